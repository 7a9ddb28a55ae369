"""A conversation with a small language model: `python examples/chat.py "Why?" "And then?"`."""

import sys
import time

import torch
import transformers

import eggfuse

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    generator = eggfuse.TextGenerator(model.eval(), strict=True)
    printer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

    messages = []
    for question in sys.argv[1:] or ["Why is the sky blue?", "Say that in one sentence."]:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        start = time.perf_counter()  # the earlier turns are cached
        whole = generator.generate(**prompt, max_new_tokens=200, streamer=printer)
        reply = whole[0, prompt["input_ids"].shape[1] :]
        print(f"{len(reply)} tokens in {time.perf_counter() - start:.1f} s")
        text = tokenizer.decode(reply, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})
