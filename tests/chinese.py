"""Made-up Chinese: words of unequal frequency, without spaces."""

import json
import random

# The last two need four bytes in GB18030. The second byte of the one before is a backslash's.
WORDS = (
    "我们 中国 人民 今天 天气 很好 学习 语言 模型 训练 数据 世界 和平 发展 经济 文化 的 了 在 是"
)
WORDS = [*WORDS.split(), "淺", "𠮷", "😀"]


def documents(count, seed=0):
    draw, weights = random.Random(seed), [1 / rank for rank in range(1, len(WORDS) + 1)]

    def sentence():
        clauses = ("".join(draw.choices(WORDS, weights, k=draw.randint(2, 6))) for _ in range(2))
        return "，".join(clauses) + "。"

    return ["".join(sentence() for _ in range(8)) for _ in range(count)]


def write_jsonl(path, texts, encoding="utf-8"):
    lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    path.write_bytes("".join(lines).encode(encoding))
    return path
