"""One LoRA step (rank 8, all seven projections, Adam, float32) beside transformers with PEFT."""

import argparse

import numpy as np
from harness import Process, header, row, spread


class Jaxslide:
    def __init__(self, source: str) -> None:
        import optax

        import jaxslide

        model = jaxslide.load(source, dtype="float32").with_lora(8)
        self.api, self.state = jaxslide, jaxslide.TrainState.create(model, optax.adam(1e-4))

    def step(self, tokens: list[list[int]]) -> float:
        batch = self.api.Batch(np.array(tokens), np.ones_like(tokens, bool))
        self.state, loss = self.api.train_step(self.state, batch, donate=True)
        return float(loss)


class Peft:
    def __init__(self, source: str) -> None:
        import peft
        import torch
        from transformers import AutoModelForCausalLM, logging

        logging.disable_progress_bar()
        base = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
        base.gradient_checkpointing_enable({"use_reentrant": False})  # as jaxslide's remat does
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        self.torch, self.model = torch, peft.get_peft_model(base, config).train()
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-4)

    def step(self, tokens: list[list[int]]) -> float:
        ids = self.torch.tensor(tokens)
        loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a Hugging Face folder")
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 2048])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--without-peft", action="store_true")
    args = parser.parse_args()
    header("Tokens", "Engine", "Tokens/s", "Peak, GB", "First loss")
    for length in args.lengths:
        tokens = np.random.default_rng(0).integers(3, 600, (1, length)).tolist()
        for engine in [Jaxslide] if args.without_peft else [Jaxslide, Peft]:
            with Process(engine, args.model) as call:
                first, *steps = [call("step", tokens) for _ in range(1 + args.repeats)]
            rates = [length / seconds for seconds, _, _ in steps]
            row(length, engine.__name__, spread(rates), f"{steps[-1][2]:.2f}", f"{first[1]:.4f}")


if __name__ == "__main__":
    main()
