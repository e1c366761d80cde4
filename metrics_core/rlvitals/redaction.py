"""Leaving secrets out of text that goes to the sidecar, and from there to chat rooms and W&B."""

import os
import re
from collections.abc import Iterable, Sequence

REDACTED = "[redacted]"

_SHORTEST_SECRET = 6
"""A shorter value, such as `true` or `4096`, would blank ordinary words and numbers."""
_LONGEST_NAME = 256
_LARGEST_TOKEN_ID = 10**7

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:"
    r"\w*(?:password|passwd|passphrase|secret|credentials?|apikey|authorization|webhook)(?:_\w*)?"
    r"|(?:\w*token|auth|pass|pwd|pat|cookie|dsn|sig|signature|key)(?:_\d+)?"
    r")$"
)
_HARMLESS_NAME = re.compile(
    r"^pwd$|(?:^|_)(?:"
    r"(?:eos|bos|pad|unk|sep|cls|mask|stop|image|video|per)_token"
    r"|(?:prompt|input|label|reward|metadata|step|sort|cache)_key"
    r"|(?:image|video|audio|tools?|response|answer|messages?|text|thinking|fn|source|group)_key"
    r"|(?:teacher|tag|layer|prng)_key"
    r")$"
)
_VOCABULARY_TOKEN = re.compile(r"<[^<>\s]{1,40}>|\[[A-Z/_]{1,20}\]|\W{1,8}")
_REVISION_NAME = re.compile(r"(?i)revision|commit|(?<![a-z])(?:sha1?|hash|rev)(?![a-z])")
_NAME_AND_SEPARATOR = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]+)(?P<separator>["']?\s*[=:]\s*|\s+)"""
)
_VALUE = re.compile(r"""(?i:(?:bearer|basic|token)\s+)?(?:b?"[^"]*"?|b?'[^']*'?|[^\s&]+)""")
_URL_PASSWORD = r"(?P<kept>://[^\s/:@]*:)(?!\d+/)\S+(?=@)"
# Outside HTTP, a lone user is part of the location, as in `abfss://container@account`.
_URL_LOGIN = re.compile(rf"{_URL_PASSWORD}|(?:(?<=http://)|(?<=https://))[^\s/:@]+(?=@)")
_KNOWN_SHAPES = re.compile(
    rf"{_URL_PASSWORD}"
    r"|(?<=://)[^\s/:@]+(?=@)"  # A token in place of a URL's user.
    r"|(?<=hooks\.slack\.com/)[\w/]+|(?<=/api/webhooks/)[\w/-]+|(?<=/bot/v2/hook/)[\w-]+"
    r"|(?<=\b[Bb]earer )[\w.~+/=-]{8,}"
    r"|\b(?:hf_|gh[pousr]_)[A-Za-z0-9]{20,}"
    r"|\b(?:sk-|xox[a-z]-|glpat-|github_pat_|wandb_v1_|AIza)[\w-]{16,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*"
    r"|\beyJ[\w-]+\.[\w-]+\.[\w-]*"  # A JSON web token.
    r"|(?<![\w/])[0-9a-f]{40}(?![\w/])"  # A W&B key.
)


def is_secret_name(name: str) -> bool:
    """Whether a variable or a config key looks like a secret's: `HF_TOKEN`, but not `eos_token`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def is_secret_setting(key: str, value: object) -> bool:
    """Whether to leave a config's value out. `hub_token=None` and `end_token="</s>"` can stay."""
    if value is None or isinstance(value, bool) or not is_secret_name(key[-_LONGEST_NAME:]):
        return False
    is_token = key.lower().endswith("token")
    if isinstance(value, str):
        return bool(value) and not (is_token and _VOCABULARY_TOKEN.fullmatch(value))
    if isinstance(value, int) and is_token:  # A token's id, or a number of tokens.
        return value >= _LARGEST_TOKEN_ID
    return not isinstance(value, float)


def is_revision(key: str, value: str) -> bool:
    """Whether a setting is a git commit, which has the same shape as a W&B key."""
    return bool(re.fullmatch(r"[0-9a-f]{40}", value) and _REVISION_NAME.search(key))


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Replace what looks like a secret, and each of `secrets`, with `REDACTED`.

    It finds the values of secret-looking environment variables, what follows a secret-looking name
    as in `api_key=...`, passwords in URLs, and well-known shapes of token. Cut a text to length
    only afterwards, because part of a secret is not recognised.
    """
    return redact_known(text, known_secrets(secrets))


def known_secrets(secrets: Iterable[str] = ()) -> list[str]:
    """These and the values of secret-looking environment variables, the longest first."""
    known = {value.strip() for name, value in dict(os.environ).items() if is_secret_name(name)}
    known = {value for value in known if len(value) >= _SHORTEST_SECRET} | set(secrets) - {""}
    return sorted(known, key=len, reverse=True)


def redact_known(text: str, known: Sequence[str]) -> str:
    """`redact` for many texts, with the result of one call to `known_secrets`."""
    for secret in known:
        text = text.replace(secret, REDACTED)
    return _redact_named_values(_KNOWN_SHAPES.sub(_redacted, text))


def redact_path(path: str) -> str:
    """Redact only a URL's login and its query's secrets. The rest must still find the file."""
    if "://" not in path:
        return path
    location, mark, query = _URL_LOGIN.sub(_redacted, path).partition("?")
    return location + mark + _redact_named_values(query)


def _redacted(found: re.Match[str]) -> str:
    return (found["kept"] or "") + REDACTED


def _redact_named_values(text: str) -> str:
    kept, position = [], 0
    for found in _NAME_AND_SEPARATOR.finditer(text):
        name, separator = found["name"], found["separator"].strip()
        if found.start() < position or not is_secret_name(name):
            continue
        # Prose is not an assignment: "the token expired", "unexpected key: lm_head.weight".
        if not (separator or name.startswith("--")) or (name.lower(), separator) == ("key", ":"):
            continue
        if value := _VALUE.match(text, found.end()):
            kept += [text[position : value.start()], REDACTED]
            position = value.end()
    return "".join(kept) + text[position:]
