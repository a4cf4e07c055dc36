"""The pre-tokenizers that a GGUF file of BPE can name in `tokenizer.ggml.pre`.

llama.cpp rewrites some patterns to suit its regex engine. These are the models' own.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class PreTokenizer:
    """How text is cut into words before merging, and what else the name implies."""

    patterns: tuple[str, ...]  # Each one cuts the pieces that the one before it left.
    # Tokens are written as GPT-2's bytes, as text with U+2581 for a space, or as plain text.
    alphabet: Literal["byte_level", "metaspace", "plain"] = "byte_level"
    replacements: tuple[tuple[str, str], ...] = ()  # Patterns to replace before cutting.
    ignore_merges: bool = False  # A word that is in the vocabulary skips the merges.
    drops_whitespace: bool = False
    mask_lstrip: bool = False  # The mask token swallows the whitespace before it.
    forces_bos: bool = False  # Early Gemma 4 files turn BOS off, and the model needs it.
    # A file's own keys override the rest.
    add_bos: bool = False
    add_sep: bool = False
    nfc: bool = False
    lowercase: bool = False


# The letters that had case in the version of Unicode that DeepSeek LLM was trained with.
_DEEPSEEK_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_AFMOE_SCRIPTS = (
    "\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf"
    "\u0e40-\u0e7f\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af"
    "\u1100-\u11ff"
)
_DEEPSEEK_SYMBOLS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\u3105-\u312f]+|"
    "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+|"
    + _HAN_AND_KANA
)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

_DIGIT, _DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
# These two group digits in threes from the right. Looking ahead from every group, as the models'
# patterns do, takes quadratic time, so only a number's first group looks.
_THOUSANDS = r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})*+(?!\p{N}))|\p{N}{3}"
_THOUSANDS_AT_WORD_END = r"(?<!\d)\d{1,3}(?=(?:\d{3})*+\b)|\G(?<=\d)\d{3}"

_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOL, _SPACES = r"[^\s\p{L}\p{N}]", r"\s+(?!\S)|\s+"
_LINES = r"[^\n]+|\n+"


def _words(letters: str = r"\p{L}+") -> str:
    return f"{_CONTRACTION}|{_LEAD}{letters}"


def _cased_words(upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"(?:{_LEAD}{upper}*{lower}+|{_LEAD}{upper}+{lower}*)"


def _pattern(
    *words_and_digits: str,
    symbols: str = rf"{_SYMBOL}+[\r\n]*",
    newlines: str = r"\s*[\r\n]+",
    spaces: str = _SPACES,
) -> str:
    """GPT-4's pattern, with the parts that its descendants change."""
    return "|".join((*words_and_digits, f" ?{symbols}", newlines, spaces))


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?{_SYMBOL}+|{_SPACES}"
_LLAMA3, _QWEN2 = _pattern(_words(), _DIGITS), _pattern(_words(), _DIGIT)
_QWEN35 = _pattern(_words(r"[\p{L}\p{M}]+"), _DIGIT, symbols=r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_O200K_WORDS, _O200K_SYMBOLS = f"{_cased_words()}{_CONTRACTION}?", rf"{_SYMBOL}+[\r\n/]*"
_O200K = _pattern(_O200K_WORDS, _DIGITS, symbols=_O200K_SYMBOLS)
TEKKEN = _pattern(_cased_words(), _DIGIT, symbols=_O200K_SYMBOLS)
_DEEPSEEK3_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_DEEPSEEK3_SYMBOLS = r"[\p{P}\p{S}]+[\r\n]*"
_DEEPSEEK3 = _pattern(_DEEPSEEK3_WORDS, symbols=_DEEPSEEK3_SYMBOLS)
_SPARK = _pattern(_DEEPSEEK3_WORDS, symbols=r"[\p{P}\p{S}]+", newlines=r"[\r\n]")
_KIMI_WORDS = _cased_words(rf"[{_UPPER}&&\P{{Han}}]", rf"[{_LOWER}&&\P{{Han}}]")
_JAIS2_SPACES = "".join(rf"\s{{{1 << n}}}(?!\S)|" for n in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s"
_EXAONE_MOE = _pattern(
    _words(r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+"),
    _DIGIT,
    symbols=rf"{_SYMBOL}+[\r\n/]?",
    newlines=r"\s*[\r\n]",
)
_CHAMELEON = ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT)

_BY_NAMES = {
    # GPT-2's pattern.
    "gpt-2 gpt2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum "
    "jina-es jina-de": PreTokenizer((_GPT2,)),
    "jina-v2-es jina-v2-de modern-bert": PreTokenizer((_GPT2,), mask_lstrip=True),
    "jina-v1-en roberta-bpe": PreTokenizer((_GPT2,), add_sep=True),
    "jina-v2-code": PreTokenizer((_GPT2,), add_sep=True, mask_lstrip=True),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer(
        (_DIGIT, _GPT2)
    ),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "chameleon": PreTokenizer((*_CHAMELEON, r"[\p{P}!-/:-@\[-`{-~]", _GPT2), add_bos=True),
    # GPT-4's pattern.
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": PreTokenizer(
        (_LLAMA3,), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "glm4 glm5": PreTokenizer((_LLAMA3,), ignore_merges=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_QWEN2,), nfc=True),
    "stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 domyn-edge": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_QWEN35,)),
    "laguna": PreTokenizer((_LINES, _QWEN2)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer(
        (_pattern(_words(), _DIGIT, newlines=r"\s*[\r\n]"),)
    ),
    "seed-coder": PreTokenizer((_pattern(_words(), _DIGIT, symbols=f"{_SYMBOL}+"),)),
    "ufakzeka": PreTokenizer((_pattern(rf"{_LEAD}\p{{L}}+", _DIGIT),)),
    "jais-2": PreTokenizer((_pattern(_words(), _DIGITS, spaces=_JAIS2_SPACES),)),
    "minicpm5": PreTokenizer((_DIGITS, _pattern(_words(), _NUMBER)), ignore_merges=True),
    "k2-horizon": PreTokenizer((_pattern(_words("[\\p{L}\\p{M}\u200c\u200d]+"), _DIGITS),)),
    "exaone-moe": PreTokenizer((_EXAONE_MOE,)),
    # GPT-4o's pattern, in which a capital letter begins a word.
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_O200K,)),
    "inkling2 granite-embed-multi-97m": PreTokenizer((_O200K,), ignore_merges=True),
    "tiny_aya cohere2moe": PreTokenizer((_THOUSANDS_AT_WORD_END, _O200K)),
    "tekken pixtral": PreTokenizer((TEKKEN,), ignore_merges=True, add_bos=True),
    "tekken-num3": PreTokenizer(
        (_pattern(_cased_words(), _THOUSANDS, symbols=_O200K_SYMBOLS),),
        ignore_merges=True,
        add_bos=True,
    ),
    "nemotron-3.5-embed": PreTokenizer(
        (TEKKEN,), replacements=(("(?<=[\\[<])\u200c", ""),), ignore_merges=True, add_bos=True
    ),
    "youtu": PreTokenizer(
        (_YOUTU_SCRIPTS, _pattern(_O200K_WORDS, _DIGIT, symbols=_O200K_SYMBOLS)), ignore_merges=True
    ),
    "kimi-k2": PreTokenizer((_pattern(r"\p{Han}+", f"{_KIMI_WORDS}{_CONTRACTION}?", _DIGITS),)),
    "flint": PreTokenizer(
        (_DIGITS, _HAN_AND_KANA, _pattern(_O200K_WORDS, symbols=_DEEPSEEK3_SYMBOLS))
    ),
    # DeepSeek's patterns.
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)
    ),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?[{_DEEPSEEK_LETTERS}]+",
            _DEEPSEEK_SYMBOLS,
            r"(?<!\s)\s++$",
            _DEEPSEEK_SCRIPTS,
            _NUMBER,
        )
    ),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer((_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)),
    "spark2_5": PreTokenizer((_DIGITS, _HAN_AND_KANA, _SPARK, _DIGIT)),
    "afmoe": PreTokenizer((_THOUSANDS, f"[{_AFMOE_SCRIPTS}]+", _DEEPSEEK3)),
    # BLOOM's pattern.
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    # SuperBPE, whose tokens span words.
    "superbpe": PreTokenizer((_NUMBER, _THOUSANDS.replace(_DIGIT, r"\d"))),
    "zonos3": PreTokenizer((rf"{_DIGITS}| ?{_SYMBOL}{{2,}}[\r\n/]*| +(?!\S)",)),
    # BPE over characters.
    "gemma4 granite-embed-multi-311m": PreTokenizer((_LINES,), "metaspace", forces_bos=True),
    "sarvam-moe domyn-small": PreTokenizer((_LINES,), "metaspace"),
    "mmbert": PreTokenizer(
        (r"▁[^▁\n]*",), "metaspace", replacements=((r"^(?=[^\n ▁])", " "),), mask_lstrip=True
    ),
    "soprano": PreTokenizer(
        (_DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"),
        "plain",
        replacements=((r"\s+", " "),),
        lowercase=True,
    ),
    "whitespace": PreTokenizer((), "plain", drops_whitespace=True),
}
PRE_TOKENIZERS = {name: row for names, row in _BY_NAMES.items() for name in names.split()}
