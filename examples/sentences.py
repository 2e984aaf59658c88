"""Flagging off-topic text: sentence embeddings, projected over gRPC.

    pip install huggingface-hub onnxruntime 'tokenizers>=1'
    python examples/sentences.py

The topic is the docstrings of the installed SciPy. The encoder is all-MiniLM-L6-v2, about 90 MB.
"""

import ast
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import scipy
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import eigenfold
from eigenfold_service.server import serving

OFF_TOPIC = [
    "Simmer the onions in butter until they are golden.",
    "The goalkeeper saved a penalty in the last minute.",
    "My flight to Lisbon was cancelled because of the storm.",
    "She sang the aria to a silent opera house.",
    "Parliament will vote on the pension reform in May.",
    "The puppy chewed through both of my slippers.",
]

tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).compile()
encoder = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def embed(sentences: list[str]) -> np.ndarray:
    sums = []
    for start in range(0, len(sentences), 32):
        tokens = tokenizer.encode_batch(sentences[start : start + 32])
        ids, mask = np.array([t.ids for t in tokens]), np.array([t.attention_mask for t in tokens])
        ids, mask = ids[:, mask.any(axis=0)], mask[:, mask.any(axis=0)]
        states = encoder.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
        sums.append((states * mask[..., None]).sum(axis=1))
    return np.vstack(sums)


def first_lines(package: Path) -> list[str]:
    trees = (ast.parse(path.read_bytes()) for path in package.rglob("*.py") if "tests" not in path.parts)
    functions = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    lines = {(ast.get_docstring(function) or "").partition("\n")[0] for function in functions}
    return sorted(line for line in lines if 25 < len(line) < 100)


on_topic = np.random.default_rng(0).permutation(embed(first_lines(Path(scipy.__file__).parent)))
with tempfile.TemporaryDirectory() as store:
    eigenfold.fit(on_topic[500:], store, metric="cosine")
    with serving(store, listen="127.0.0.1:0") as server, eigenfold.Client(server.address) as client:
        print(f"Fitted {len(on_topic) - 500:,} sentences.")
        print(f"Of 500 more on the topic, {client.project(on_topic[:500]).is_novel.sum()} are novel.")
        for sentence, novelty in zip(OFF_TOPIC, client.project(embed(OFF_TOPIC)).novelty, strict=True):
            print(f"{novelty:.2f} {'novel   ' if novelty > 1 else 'ordinary'} {sentence}")
