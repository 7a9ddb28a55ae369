"""Streams a small language model's reply: `python examples/chat.py "Why is the sky blue?"`."""

import sys
import time

import torch
import transformers

import eggfuse

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    question = " ".join(sys.argv[1:]) or "Why is the sky blue?"
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    generator = eggfuse.TextGenerator(model.eval(), max_length=1024, strict=True)

    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    printer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
    start, count = time.perf_counter(), 0
    for token in generator.stream(prompt, max_new_tokens=200):
        printer.put(torch.tensor([token]))
        count += 1
    printer.end()
    print(f"{count} tokens in {time.perf_counter() - start:.1f} s")
