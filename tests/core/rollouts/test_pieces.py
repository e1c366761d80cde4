import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from rlvitals.rollouts.pieces import PieceDecoder

TEXT = "the cat  sat 猫🙂 on it"


def trained(kind):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = getattr(pre_tokenizers, kind)()
    tokenizer.decoder = getattr(decoders, kind)()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "ByteLevel" else list(TEXT)
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=["<end>"])
    tokenizer.train_from_iterator(["the cat sat on the mat"], trainer)
    return tokenizer


@pytest.mark.parametrize("kind", ["ByteLevel", "Metaspace"])
def test_pieces_join_to_the_text_with_its_spaces_and_whole_characters(kind):
    tokenizer = trained(kind)
    ids = tokenizer.encode(TEXT + "<end>").ids
    pieces = PieceDecoder(tokenizer).pieces(ids)
    assert len(pieces) == len(ids)
    assert "".join(pieces) == f" {TEXT}<end>"


def test_the_trainer_s_own_tokenizer_is_never_used():
    class Letters:
        pad_token_id, calls = 0, 0

        def decode(self, ids):
            self.calls += 1
            return "".join(chr(97 + each) for each in ids)

    tokenizer = Letters()
    for decode in tokenizer, tokenizer.decode:
        assert PieceDecoder(decode).prompt([0, 0, 1, 0, -100, 2, 0]) == "bac"
    assert tokenizer.calls == 0


def test_something_that_cannot_decode_is_refused():
    with pytest.raises(TypeError, match="Pass a tokenizer"):
        PieceDecoder("Qwen/Qwen3-8B")
