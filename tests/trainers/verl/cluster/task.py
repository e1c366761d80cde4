"""A tiny random Llama, its prompts, and a reward for the share of even numbers in a response."""

WORDS = ["<pad>", "<eos>", *map(str, range(62))]
PROMPTS = 56


def compute_score(solution_str, **_):
    numbers = [int(word) for word in solution_str.split()]
    return sum(number % 2 == 0 for number in numbers) / max(len(numbers), 1)


def write(folder):
    """Write `model` and `prompts.parquet`."""
    import pandas
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder / "model")

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    model = LlamaForCausalLM(config)
    torch.nn.init.normal_(model.lm_head.weight, std=0.4)  # Temperature can't show on flat logits.
    model.save_pretrained(folder / "model")

    rows = [
        {
            "data_source": "even",
            "prompt": [{"role": "user", "content": f"{i} {i + 1} {i + 2}"}],
            "reward_model": {"style": "rule", "ground_truth": ""},
            "extra_info": {"index": i},
        }
        for i in range(PROMPTS)
    ]
    pandas.DataFrame(rows).to_parquet(folder / "prompts.parquet")
