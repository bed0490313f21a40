// The shell command that forks a thread at an event.

const FORKS_LOG = "forks.db";

function shellWord(word) {
  if (/[\0-\x1f\x7f]/.test(word)) {
    // Pasted as they are, control characters would act on the terminal.
    const escape = (sign) => `\\x${sign.charCodeAt(0).toString(16).padStart(2, "0")}`;
    return `$'${word.replace(/[\0-\x1f\x7f'\\]/g, escape)}'`;
  }
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\"'\"'")}'`;
}

function forkCommand({ log, thread: { name }, offset }) {
  let into = `${name}-at-${offset}`;
  while (log.threads.has(into)) into += "b";
  const source = shellWord(log.data.source?.replace(/^-/, "./-") ?? "LOG");
  // A recording cannot be added to, so its forks go in a log of their own.
  const isRecording = log.data.source?.endsWith(".jsonl");
  const setup = isRecording ? `eventpregel import ${FORKS_LOG} ${source} && ` : "";
  const place = `${isRecording ? FORKS_LOG : source} ${shellWord(name)}`;
  // After `--`, a name that starts with a dash is not taken for an option.
  return name.startsWith("-")
    ? `${setup}eventpregel fork --at ${offset} --into=${shellWord(into)} -- ${place}`
    : `${setup}eventpregel fork ${place} --at ${offset} --into ${shellWord(into)}`;
}
