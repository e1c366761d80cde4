"""A real fast tokenizer that needs no download."""

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast


def numbered_tokenizer(ids):
    """The text of id 7 is `<7>`. Id 2 ends a sequence."""
    backend = Tokenizer(models.WordLevel({f"<{each}>": each for each in {2, *ids}}, "<2>"))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<2>")


def numbered_text(ids):
    return "".join(f"<{each}>" for each in ids)
