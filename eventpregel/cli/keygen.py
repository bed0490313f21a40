"""The command that makes keys."""

from eventpregel.cli.parameters import command
from eventpregel.cli.terminal import say, say_json
from eventpregel.log.encryption.keys import generate_key


@command("keygen", "")
def keygen(as_json: bool) -> None:
    """Print a new key for an encrypted log.

    Keep it with your other secrets, and pass it in EVENTPREGEL_KEY. Without it, nobody can read
    the log.
    """
    key = generate_key()
    say_json({"key": key}) if as_json else say(key)
