"""Small texts and small `transformers` folders, made on the spot."""

import json
import random

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

GOOD, BAD = ["good", "fine", "great", "lovely"], ["bad", "awful", "poor", "dreadful"]
FILLER = ["the", "film", "was", "really", "quite", "a", "story", "and", "very", "it"]
SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
SPECIAL |= {"mask_token": "[MASK]", "eos_token": "[END]"}
WORDS = [*SPECIAL.values(), *GOOD, *BAD, *FILLER]

SIZES = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "max_position_embeddings": 32}
KINDS = {
    "bert": ("AutoModelForMaskedLM", {"intermediate_size": 24}),
    "distilbert": ("AutoModelForMaskedLM", {"hidden_dim": 24}),
    "gpt2": ("AutoModelForCausalLM", {}),
    "llama": ("AutoModelForCausalLM", {"intermediate_size": 24, "num_key_value_heads": 1, "attention_dropout": 0.2}),
}


def reviews(count, seed):
    """Rows of different lengths, whose label follows from one word."""
    draw = random.Random(seed)
    rows = []
    for index in range(count):
        label, words = (("liked", GOOD), ("disliked", BAD))[index % 2]
        text = [*draw.choices(FILLER, k=draw.randint(1, 9)), draw.choice(words)]
        rows.append({"text": " ".join(draw.sample(text, len(text))), "label": label})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_text(path):
    path.write_text("\n".join(row["text"] for row in reviews(120, 0)))
    return str(path)


def randomised(model, std=0.3):
    """Fresh biases are 0 and fresh attention is nearly uniform, which would hide mistakes in both."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=std)
    return model


def write_model(folder, kind, std=0.3, **settings):
    """Saves a tiny model and its tokenizer as `transformers` does, and returns the model."""
    import transformers

    auto, specific = KINDS[kind]
    ids = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 5, "eos_token_id": 5}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | ids | specific | settings)
    model = getattr(transformers, auto).from_config(config)
    (randomised(model, std) if std else model).save_pretrained(folder)
    write_tokenizer(folder, *(("[CLS]", "[SEP]") if "bert" in kind else ()))
    return model.eval()


def write_tokenizer(folder, first=None, last=None, added=(), **special):
    """It puts `first` before each text and `last` after it, and has the special tokens `added` beyond `WORDS`."""
    import transformers

    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if first and last:
        tokenizer.post_processor = processors.BertProcessing((last, WORDS.index(last)), (first, WORDS.index(first)))
    elif first:
        tokenizer.post_processor = processors.TemplateProcessing(f"{first} $A", None, [(first, WORDS.index(first))])
    roles = {role: token for role, token in (SPECIAL | special).items() if token}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)
    wrapped.add_tokens(list(added), special_tokens=True)
    wrapped.save_pretrained(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors")


def first_batch(task, count=4, split="train"):
    rows = task.dataset(split)
    return task.collate([rows[index] for index in range(count)], list(range(count)))


def their_loss(model, batch):
    """The summed loss of a `transformers` language model on one of gacc's batches."""
    logits = model(input_ids=batch["tokens"]).logits
    if "predict_indices" in batch:
        logits = logits[torch.arange(len(logits))[:, None], batch["predict_indices"]]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum")


def load_export(folder, auto):
    import transformers

    model, report = getattr(transformers, auto).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model, transformers.AutoTokenizer.from_pretrained(folder)
