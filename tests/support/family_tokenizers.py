"""Small tokenizers, trained with the tokenizers library, in the spellings of the published families."""

import functools
import json
from collections.abc import Callable
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

from support.sample_texts import CODE, PROSE, SCRIPTS

_CORPUS = [PROSE, CODE, *SCRIPTS[:3], " " * 40, "a" * 40, "ab" * 20, "1234567890" * 4]
_SENTENCEPIECE_SPECIALS = ["<unk>", "<s>", "</s>"]


# It cuts a word where its case changes.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_O200K_PATTERN = "|".join(
    [
        *(
            rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
        ),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


def _split_pattern(digits: str, marks: str = "") -> Regex:
    word = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return Regex(
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{word}+|{digits}"
        rf"| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _train(
    splitter: Any, alphabet: list[str], corpus: list[str] = _CORPUS
) -> tuple[list[str], list[tuple[str, str]]]:
    """Returns the tokens in order, and the merges."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [(left, right) for left, right in model["merges"]]


def _model(tokens: list[str], merges: list[tuple[str, str]], **options: Any) -> Tokenizer:
    return Tokenizer(
        models.BPE({token: id_ for id_, token in enumerate(dict.fromkeys(tokens))}, merges, **options)
    )


def _bos_processor(tokenizer: Tokenizer, bos: str) -> Any:
    return processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))])


def _byte_level(split: Any, unmerged: list[str], corpus: list[str] = _CORPUS) -> Tokenizer:
    splitter = splitters.Sequence([split, splitters.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokens, merges = _train(splitter, splitters.ByteLevel.alphabet(), corpus)
    tokenizer = _model(tokens + unmerged, merges, ignore_merges=bool(unmerged))
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece() -> Tokenizer:
    tokens, merges = _train(splitters.Metaspace(split=False), [])
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = _SENTENCEPIECE_SPECIALS + fallback + tokens
    tokenizer = _model(tokens, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = _bos_processor(tokenizer, "<s>")
    return tokenizer


def _llama3() -> Tokenizer:
    tokenizer = _byte_level(
        splitters.Split(_split_pattern(r"\p{N}{1,3}"), "isolated"), unmerged=["'LL", "Ġhello", "222"]
    )
    tokenizer.add_special_tokens(
        ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    )
    bos = _bos_processor(tokenizer, "<|begin_of_text|>")
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), bos])
    return tokenizer


def _qwen(pattern: Regex | None = None, corpus: list[str] = _CORPUS) -> Tokenizer:
    tokenizer = _byte_level(splitters.Split(pattern or _split_pattern(r"\p{N}"), "isolated"), [], corpus)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.post_processor = processors.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in ("<think>", "</think>")])
    return tokenizer


def _qwen3_5() -> Tokenizer:
    """Combining marks count as letters, and the corpus has words whose merges reach across them."""
    return _qwen(_split_pattern(r"\p{N}", marks=r"\p{M}"), _CORPUS + SCRIPTS[3:5] * 4)


def _llama2(normalized: bool = False) -> Tokenizer:
    tokenizer = _sentencepiece()
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(
        [AddedToken(each, normalized=normalized) for each in _SENTENCEPIECE_SPECIALS]
    )
    return tokenizer


def _mistral() -> Tokenizer:
    tokenizer = _sentencepiece()
    tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens([*_SENTENCEPIECE_SPECIALS, "[INST]", "[/INST]"])
    return tokenizer


def _gemma() -> Tokenizer:
    """Runs of newlines and of spaces are added tokens, and the tab has no byte token."""
    specials, runs = (
        ["<pad>", "<eos>", "<bos>", "<unk>"],
        ["<mask>", "\n", "\n\n", "▁▁", "▁▁▁", "\t", "<table>"],
    )
    tokens, merges = _train(splitters.Metaspace(prepend_scheme="never", split=False), [])
    fallback = [f"<0x{byte:02X}>" for byte in range(256) if byte != ord("\t")]
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    tokenizer = _model(specials + runs + fallback + tokens, merges, **options)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = splitters.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.post_processor = _bos_processor(tokenizer, "<bos>")
    tokenizer.add_special_tokens([*specials, "<start_of_turn>", "<end_of_turn>"])
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in runs])
    return tokenizer


def _gpt_oss() -> Tokenizer:
    tokenizer = _byte_level(splitters.Split(Regex(_O200K_PATTERN), "isolated"), unmerged=["Ġhello"])
    tokenizer.post_processor = processors.ByteLevel()
    tokenizer.add_special_tokens(["<|startoftext|>", "<|return|>", "<|start|>", "<|message|>", "<|end|>"])
    return tokenizer


def _olmo2() -> Tokenizer:
    """Phi-4's is of this kind too."""
    tokenizer = _byte_level(
        splitters.Split(_split_pattern(r"\p{N}{1,3}"), "removed", invert=True), unmerged=[]
    )
    tokenizer.add_special_tokens(["<|endoftext|>", AddedToken("<|im_end|>", lstrip=True, rstrip=True)])
    return tokenizer


FAMILIES: dict[str, Callable[[], Tokenizer]] = {
    "llama3": _llama3,
    "qwen": _qwen,
    "qwen3_5": _qwen3_5,
    "llama2": _llama2,
    "llama2-normalized": functools.partial(_llama2, normalized=True),
    "mistral": _mistral,
    "gemma": _gemma,
    "gpt_oss": _gpt_oss,
    "olmo2": _olmo2,
}


@functools.cache
def family_json(name: str) -> str:
    """The text of a tokenizer.json."""
    return str(FAMILIES[name]().to_str())
