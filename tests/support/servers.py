"""`jaxslide serve` as a real process on loopback, and a local task for lm-eval."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from PIL import Image

from tests.support.pictures import data_url

API_KEY = "sesame"


@contextlib.contextmanager
def serving(*flags, key="none"):
    import openai

    command = [sys.executable, "-m", "jaxslide", "serve", "--port=0", *map(str, flags)]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        log = Path(file.name)
        try:
            wait_until(lambda: "Serving at" in log.read_text() or process.poll() is not None, 600)
            assert process.poll() is None, log.read_text()
            address = re.search(r"http://(127\.0\.0\.1:\d+)/v1", log.read_text())
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(
                base_url=address[0], api_key=key, max_retries=0, http_client=direct
            )
            with client:
                yield SimpleNamespace(client=client, address=address[1], process=process, log=log)
        finally:
            process.kill()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)


def evaluate(model, model_args=None, **options):
    """Every response of three small tasks, one of each type, in one flat list, and their scores."""
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    facts = [("France", "Paris"), ("Japan", "Tokyo"), ("Italy", "Rome"), ("Kenya", "Nairobi")]
    facts += [("Peru", "Lima"), ("Norway", "Oslo")]
    cities = [city for _, city in facts]
    rows = [
        {"q": f"The capital of {country} is", "a": city, "all": cities, "label": index}
        for index, (country, city) in enumerate(facts)
    ]
    data = datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
    common = {"custom_dataset": lambda **_: data, "test_split": "test", "doc_to_text": "q"}
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "all", "doc_to_target": "label"}
    choosing |= {"num_fewshot": 2, "fewshot_split": "test", "metric_list": [{"metric": "acc"}]}
    writing = {"output_type": "generate_until", "doc_to_target": "a"}
    writing["generation_kwargs"] = {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False}
    reading = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "q"}
    tasks = {"choosing": choosing, "writing": writing, "reading": reading}
    results = lm_eval.simple_evaluate(
        model,
        model_args,
        tasks=[common | {"task": name} | task for name, task in tasks.items()],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
        **options,
    )
    responses = [sample["resps"] for name in tasks for sample in results["samples"][name]]
    scores = {
        f"{name} {metric}": value
        for name in tasks
        for metric, value in results["results"][name].items()
        if isinstance(value, float)
    }
    return _flat(responses), scores


def _flat(value):
    is_nested = isinstance(value, list | tuple)
    return [leaf for item in value for leaf in _flat(item)] if is_nested else [value]


def evaluate_over_http(server, source, **arguments):
    arguments |= {"base_url": f"http://{server.address}/v1/completions", "model": str(source)}
    arguments |= {"tokenizer_backend": "huggingface", "add_bos_token": True, "max_retries": 1}
    return evaluate("local-completions", arguments, batch_size=4)


def evaluate_with_transformers(source):
    arguments = {"pretrained": str(source), "dtype": "float32", "add_bos_token": True}
    return evaluate("hf", arguments, device="cpu")


def fetch(server, path, body=None, headers=None):
    headers = {"Authorization": f"Bearer {API_KEY}"} if headers is None else headers
    body = json.dumps(body) if isinstance(body, dict) else body
    response = server.http.request(
        "GET" if body is None else "POST", path, content=body, headers=headers
    )
    return response.status_code, response.text


def blank_image(*size):
    return data_url(Image.new("1", size))
