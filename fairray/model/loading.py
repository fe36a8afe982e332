"""Loads the model that a job names, with the back end that its files call for.

- In the format of transformers, CLIP, SigLIP, and SigLIP 2 at a fixed size work. Other architectures are
  refused.
- In open_clip's format, CLIP, SigLIP and CoCa work, on its own towers or timm's. NaFlex towers get images of
  one size, with a warning. MaMMUT, GenLIP and audio models are refused.

A model keeps its own preprocessing, and is exported in the format that it came in. Code that comes with it is
never run.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import huggingface_hub
import torch
import transformers.dynamic_module_utils
from huggingface_hub.errors import EntryNotFoundError

from fairray.config.towers import Model
from fairray.errors import RunError, UserError
from fairray.model.backend import Backend, Unusable
from fairray.model.usage import OPEN_CLIP_CONFIG, TRANSFORMERS_CONFIG, fetched, read_usage


def load_backend(settings: Model, seed: int) -> Backend:
    """Load from the local cache if possible, and ask the model hub only for what that lacks."""
    # Refuses a model from a newer fairray.
    read_usage(settings)
    with refusing(settings, "load"), _without_questions():
        load = _loader(settings)
        with suppress(Exception), _hub_offline():
            return _seeded(load, seed)
        return _seeded(load, seed)


@contextmanager
def refusing(settings: Model, action: str) -> Iterator[None]:
    """Whatever a library raises about a model becomes one message."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        named = settings.name or f"{settings.image_tower} with {settings.text_tower}"
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        may_be_the_hub = action == "load" and not (
            isinstance(error, Unusable) or named.startswith("local-dir:")
        )
        advice = "\nCheck the name and the connection." * may_be_the_hub
        raise UserError(f"model: cannot {action} {named}: {reason}{advice}") from error


def _loader(settings: Model) -> Callable[[], Backend]:
    """Each library takes seconds to import, so only the one that is needed is."""
    scheme, _, place = (fetched(settings).name or "").partition(":")
    if scheme in ("local-dir", "hf-hub") and not _is_open_clips(scheme, place):
        from fairray.model.transformers_backend import TransformersBackend

        return partial(TransformersBackend, place, settings.image_size)
    from fairray.model.open_clip_loading import load_joined, load_named

    return partial(load_named if settings.name else load_joined, settings)


def _is_open_clips(scheme: str, place: str) -> bool:
    """Some models come in both formats; open_clip's is then taken."""
    if _has_file(scheme, place, OPEN_CLIP_CONFIG):
        return True
    if _has_file(scheme, place, TRANSFORMERS_CONFIG):
        return False
    fix = (
        "check the folder" if scheme == "local-dir" else "check the id, the connection and your access to it"
    )
    raise Unusable(f"found neither {OPEN_CLIP_CONFIG} nor {TRANSFORMERS_CONFIG} there; {fix}")


def _has_file(scheme: str, place: str, name: str) -> bool:
    if scheme == "local-dir":
        return Path(place, name).is_file()
    if (cached := huggingface_hub.try_to_load_from_cache(place, name)) is not None:
        # The cache also remembers that a file does not exist.
        return isinstance(cached, str)
    with suppress(EntryNotFoundError):
        return bool(huggingface_hub.hf_hub_download(place, name))
    return False


def _seeded(load: Callable[[], Backend], seed: int) -> Backend:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        backend = load()
    backend.module.eval()
    return backend


@contextmanager
def _hub_offline() -> Iterator[None]:
    before, huggingface_hub.constants.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        huggingface_hub.constants.HF_HUB_OFFLINE = before


@contextmanager
def _without_questions() -> Iterator[None]:
    """No logs, since what they warn of is an error here, and no offer to run a model's own code."""
    # For weights in a .bin file, transformers would ask a service on the hub to convert them.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    remote_code = transformers.dynamic_module_utils
    level, patience = logging.root.manager.disable, remote_code.TIME_OUT_REMOTE_CODE
    logging.disable(logging.ERROR)
    transformers.utils.logging.disable_progress_bar()
    # open_clip gives no way to pass trust_remote_code=False for a text tower.
    remote_code.TIME_OUT_REMOTE_CODE = 0
    try:
        yield
    finally:
        logging.disable(level)
        remote_code.TIME_OUT_REMOTE_CODE = patience
