"""The task of the LoRA notebook, trained by `finetune` and by TRL's `SFTTrainer`, both packing.

The recipe is the same: LoRA of rank 8 and alpha 16 on the seven projections, Adam with clipping at
1, a warm-up and a cosine decay, and the same tokens and targets. TRL packs by best fit, and passes
positions that restart, from which transformers makes a mask for each document, also for SDPA. The
first loss checks that. It is that of the held-out records as each trainer packs them, and would
differ if one let documents see each other. jaxslide measures the accuracy of every adapter.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
import time
from pathlib import Path

from harness import Process, header, row

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "3_lora_fine_tuning.ipynb"
RANK, ALPHA, WARMUP_STEPS = 8, 16, 3
WARM_STEPS = 2


def task() -> tuple[list[dict], list[dict]]:
    """The records to train on and those that are held out, from the notebook's own cell."""
    sources = ("".join(cell["source"]) for cell in json.loads(NOTEBOOK.read_text())["cells"])
    (cell,) = (source for source in sources if "def summaries" in source)
    names: dict = {}
    with contextlib.redirect_stdout(io.StringIO()):
        exec(f"import ast, random, sysconfig\nfrom pathlib import Path\n{cell}", names)
    return names["training"], names["held_out"]


class Jaxslide:
    def __init__(self, source: str, dtype: str, remat: bool) -> None:
        import jaxslide

        self.api, self.source, self.remat = jaxslide, source, remat
        self.model = jaxslide.load(source, dtype=dtype)
        self.tokenizer = jaxslide.load_tokenizer(source)

    def train(self, training: list, held_out: list, recipe: dict, out: str) -> dict:
        times = []
        result = self.api.finetune(
            self.model,
            self.tokenizer,
            training,
            out,
            validation=held_out,
            pack=True,
            epochs=recipe["epochs"],
            max_length=recipe["length"],
            batch_size=recipe["rows"],
            learning_rate=recipe["learning_rate"],
            warmup_steps=WARMUP_STEPS,
            lora_rank=RANK,
            lora_alpha=ALPHA,
            remat=self.remat,
            save_every=10**6,
            on_step=lambda line: times.append(time.perf_counter()),
            adapter_only=True,
            base=self.source,
        )
        return {"times": times[1:], "first_loss": result.metrics[0]["validation_loss"]}


class Trl:
    def __init__(self, source: str, dtype: str, remat: bool) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.dtype, self.remat = dtype, remat
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(source)

    def train(self, training: list, held_out: list, recipe: dict, out: str) -> dict:
        import datasets
        import peft
        import transformers
        import trl

        times = []

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, *_: object, **__: object) -> None:
                times.append(time.perf_counter())

        config = trl.SFTConfig(
            out,
            use_cpu=True,
            bf16=self.dtype == "bfloat16",
            gradient_checkpointing=self.remat,
            packing=True,
            num_train_epochs=recipe["epochs"],
            max_length=recipe["length"],
            per_device_train_batch_size=recipe["rows"],
            per_device_eval_batch_size=recipe["rows"],
            learning_rate=recipe["learning_rate"],
            warmup_steps=WARMUP_STEPS,
            lr_scheduler_type="cosine_with_min_lr",
            lr_scheduler_kwargs={"min_lr_rate": 0.1},
            save_strategy="no",
            report_to="none",
        )
        trainer = trl.SFTTrainer(
            self.model,
            config,
            train_dataset=datasets.Dataset.from_list(list(map(self._encoded, training))),
            eval_dataset=datasets.Dataset.from_list(list(map(self._encoded, held_out))),
            processing_class=self.tokenizer,
            peft_config=peft.LoraConfig(
                r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
            ),
            callbacks=[Clock()],
        )
        first_loss = self._loss_per_target(trainer)
        trainer.train()
        trainer.model.save_pretrained(out)
        return {"times": times, "first_loss": first_loss}

    def _encoded(self, record: dict) -> dict:
        prompt, reply = encoded(self.tokenizer, record)
        return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}

    @staticmethod
    def _loss_per_target(trainer: object) -> float:
        """TRL's own `eval_loss` is a mean of its batches' means."""
        total = count = 0
        for batch in trainer.get_eval_dataloader():
            targets = int((batch["labels"] != -100).sum())
            loss, _, _ = trainer.prediction_step(trainer.model, batch, prediction_loss_only=True)
            total += float(loss) * targets
            count += targets
        return total / count


class TrlAtTargets(Trl):
    """On a GPU, TRL makes logits only at the targets. This makes it do so on a CPU too."""

    def __init__(self, source: str, dtype: str, remat: bool) -> None:
        from trl.trainer import utils

        super().__init__(source, dtype, remat)
        assert callable(utils._use_triton)  # in TRL 1.21, that module asks it nothing else
        utils._use_triton = lambda device: True


def as_messages(record: dict) -> list[dict]:
    return [{"role": "user", "content": record["prompt"]}]


def encoded(tokenizer: object, record: dict) -> tuple[list[int], list[int]]:
    """The ids of the prompt and of the targets, which end with the turn, as `finetune` has them."""
    prompt = tokenizer.apply_chat_template(as_messages(record), add_generation_prompt=True)
    reply = tokenizer(record["completion"] + "<end_of_turn>", add_special_tokens=False)
    return prompt["input_ids"], reply["input_ids"]


class Judge:
    def __init__(self, source: str) -> None:
        import jaxslide

        self.api, self.source = jaxslide, source
        self.tokenizer = jaxslide.load_tokenizer(source)

    def count_targets(self, records: list) -> int:
        return sum(len(encoded(self.tokenizer, record)[1]) for record in records)

    def accuracy(self, adapter: str, held_out: list) -> float:
        model = self.api.load(self.source, adapter=adapter, dtype="float32")
        options = {"sampler": self.api.Sampler(temperature=0), "max_new_tokens": 4}
        engine = self.api.Engine(model, self.tokenizer, batch_size=20, max_length=192)
        prompts = list(map(as_messages, held_out))
        answers = [reply.text for reply in engine.run(prompts, **options)]
        pairs = zip(answers, held_out, strict=True)
        return sum(answer == record["completion"] for answer, record in pairs) / len(held_out)


def targets_per_second(times: list[float], targets: float) -> float:
    """Without the first steps, which compile, and the last, after which jaxslide saves."""
    timed = times[WARM_STEPS - 1 : -1]
    seconds_per_step = (timed[-1] - timed[0]) / (len(timed) - 1)
    return targets / len(times) / seconds_per_step


def main() -> None:
    trainers = {each.__name__: each for each in (Jaxslide, Trl, TrlAtTargets)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a hub id or a Hugging Face folder of a Gemma 3")
    parser.add_argument("--trainers", nargs="+", choices=trainers, default=list(trainers))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--remat", action="store_true", help="recompute layers, to save memory")
    parser.add_argument("--records", type=int, help="train on only so many, and only time that")
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each run
    training, held_out = task()
    training = training[: args.records]
    recipe = {name: getattr(args, name) for name in ("epochs", "length", "rows", "learning_rate")}

    header("Trainer", "Steps", "Targets/s", "Whole run, s", "Peak, GB", "First loss", "Accuracy")
    for name in args.trainers:
        with tempfile.TemporaryDirectory() as out:
            with Process(trainers[name], args.model, args.dtype, args.remat) as call:
                call("wait")
                seconds, result, peak = call("train", training, held_out, recipe, out)
            with Process(Judge, args.model) as call:
                targets = call("count_targets", training).result * args.epochs
                accuracy = "" if args.records else f"{call('accuracy', out, held_out).result:.0%}"
        times = result["times"]
        figures = (f"{targets_per_second(times, targets):.1f}", f"{seconds:.0f}", f"{peak:.2f}")
        row(name, len(times), *figures, f"{result['first_loss']:.3f}", accuracy)


if __name__ == "__main__":
    main()
