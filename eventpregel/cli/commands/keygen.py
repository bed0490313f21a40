"""The command that makes keys."""

import click

from eventpregel.cli.parameters import command
from eventpregel.cli.terminal import say, say_json, tell
from eventpregel.log.encryption.keys import generate_key


@command("keygen", "", "--signing acme")
@click.option("--signing", metavar="NAME", help="Write a key pair for seals: NAME and NAME.pub.")
def keygen(signing: str | None, as_json: bool) -> None:
    """Make a key, to encrypt a log or to sign its seals.

    A log's key is printed. Keep it with your other secrets, and pass it in EVENTPREGEL_KEY.
    Without it, nobody can read the log.
    """
    if signing is not None:
        from eventpregel.log.admin.verification.signing import generate_signing_key

        public = generate_signing_key(signing)
        if as_json:
            say_json({"private": signing, "public": f"{signing}.pub", "verifier": public})
        else:
            tell(f"Wrote {signing}, to keep secret, and {signing}.pub, for whoever checks seals.")
        return
    key = generate_key()
    say_json({"key": key}) if as_json else say(key)
