"""What would new code have done with the threads that old code recorded?

A thread is first replayed. Up to the first difference the new code has done just what the old did,
so that part is kept as it is. An experimental branch is cut there, and is fed the rest of what
people did to the thread.

| module | its job |
|---|---|
| `trace` | follows a thread's events, in the same way for a recording and for its branch |
| `script` | reads from a recording where to cut it, and the inputs, edits and answers after that |
| `calls` | serves the branch the recorded results, and holds the limit and the fakes |
| `matching` | says which recorded result is that of a call |
| `messages` | pairs the branch's messages with the recorded ones |
| `rerun` | runs the branch |
| `verdict`, `report` | compare it with the recording, and add up the outcomes |
| `worker`, `scratch` | do all that for one thread, in a log in memory |
| `parcels`, `pools`, `bulk` | take a log's threads to workers, and keep their branches |
| `updating` | writes the branch over its recording, to accept a change |
"""
