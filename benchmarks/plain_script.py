"""The baseline of small_job.py: nearest-neighbour few-shot prompting with sentence-transformers and `generate`."""

import json
import sys
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer


def build_prompts(pool: list[dict[str, str]], queries: list[str], encoder_name: str, shots: int) -> list[str]:
    """Return a prompt for each of `queries` with its `shots` nearest rows of `pool`, the nearest one last."""
    encoder = SentenceTransformer(encoder_name)
    pool_embeddings = encoder.encode([record["input"] for record in pool], convert_to_tensor=True)
    query_embeddings = encoder.encode(queries, convert_to_tensor=True)
    neighbours = encoder.similarity(query_embeddings, pool_embeddings).topk(shots).indices.flip(1).tolist()
    prompts = []
    for query, indices in zip(queries, neighbours, strict=True):
        demonstrations = [f"Input: {pool[index]['input']}\nOutput: {pool[index]['output']}" for index in indices]
        prompts.append("\n\n".join([*demonstrations, f"Input: {query}\nOutput:"]))
    return prompts


def generate_outputs(prompts: list[str], model_name: str, max_new_tokens: int) -> list[str]:
    """Return the first line of the greedy continuation of each of `prompts`, generated in one batch."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype="auto" if device == "cuda" else "float32").to(device)
    tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
    output_ids = model.generate(
        **inputs, max_new_tokens=max_new_tokens, do_sample=False, stop_strings="\n", tokenizer=tokenizer
    )
    texts = tokenizer.batch_decode(output_ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return [text.partition("\n")[0].strip() for text in texts]


def main(
    pool_path: str, queries_path: str, model_name: str, encoder_name: str, shots: str, max_new_tokens: str
) -> None:
    """Print the outputs for the JSON files `pool_path` and `queries_path` as a JSON list."""
    pool = json.loads(Path(pool_path).read_text())
    queries = [record["input"] for record in json.loads(Path(queries_path).read_text())]
    prompts = build_prompts(pool, queries, encoder_name, int(shots))
    print(json.dumps(generate_outputs(prompts, model_name, int(max_new_tokens))))


if __name__ == "__main__":
    main(*sys.argv[1:])
