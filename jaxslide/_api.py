"""Where each public name is defined."""

from jaxslide import _export
from jaxslide.checkpoints.caches import load_cache, save_cache
from jaxslide.checkpoints.drafters import load_draft
from jaxslide.checkpoints.load import load
from jaxslide.checkpoints.save import save
from jaxslide.checkpoints.tokenizer import load_tokenizer
from jaxslide.core.config import Config
from jaxslide.core.errors import CacheError, CheckpointError
from jaxslide.decoding.drafts import LookupDraft, ModelDraft
from jaxslide.decoding.generate import Generation, generate
from jaxslide.decoding.score import score
from jaxslide.decoding.state import FinishReason
from jaxslide.engine.chat import Chat
from jaxslide.engine.complete import complete, stream
from jaxslide.engine.engine import Engine
from jaxslide.engine.request import Reply
from jaxslide.model.activations import activations
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma
from jaxslide.model.sampler import Sampler
from jaxslide.text.encoding import encode, encode_with_images
from jaxslide.text.grammar import Grammar
from jaxslide.training.data.dataset import make_batch
from jaxslide.training.distillation import distill_loss
from jaxslide.training.finetune import finetune
from jaxslide.training.losses import Batch, dpo_loss
from jaxslide.training.state import TrainState, load_state, save_state
from jaxslide.training.step import loss, train_step
