"""Sentence embeddings: WordNet's definitions (Princeton University) through all-MiniLM-L6-v2.

They need Debian's `wordnet-base`, or the folder that WORDNET names, and download the encoder.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

WORDNET = Path(os.environ.get("WORDNET", "/usr/share/wordnet"))
_ENCODER = "Xenova/all-MiniLM-L6-v2"


def embedded_definitions(held_out: int, count: int) -> Iterator[np.ndarray]:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    if not WORDNET.exists():
        raise SystemExit(f"{WORDNET} is missing: install wordnet-base, or set WORDNET")
    lines = [line for path in sorted(WORDNET.glob("data.*")) for line in path.read_text().splitlines()]
    texts = sorted({line.partition(" | ")[2].partition(";")[0].strip() for line in lines} - {""})
    texts = [texts[i] for i in np.random.default_rng(0).permutation(len(texts))[: held_out + count]]
    tokenizer = Tokenizer.from_file(hf_hub_download(_ENCODER, "tokenizer.json")).compile()
    encoder = onnxruntime.InferenceSession(hf_hub_download(_ENCODER, "onnx/model.onnx"))
    tokens = [np.compress(found.attention_mask, found.ids) for found in tokenizer.encode_batch(texts)]
    lengths, rows = np.array([len(ids) for ids in tokens]), np.empty((len(texts), 384), np.float32)
    for length in np.unique(lengths):  # so that no batch needs padding
        alike = np.flatnonzero(lengths == length)
        for some in np.array_split(alike, 1 + len(alike) // 64):
            ids = np.array([tokens[i] for i in some], np.int64)
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
            rows[some] = encoder.run(None, inputs)[0].mean(axis=1)
    yield from np.split(rows / np.linalg.norm(rows, axis=1, keepdims=True), [held_out])
