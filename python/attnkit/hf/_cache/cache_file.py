"""A PagedCache as one safetensors file. docs/models.md describes the format."""

import contextlib
import copy
import json
import os
import pathlib
import secrets
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import safetensors
import safetensors.torch
import torch
from transformers.cache_utils import DummyLayer, LinearAttentionLayer

from attnkit._arrays import name_of_dtype
from attnkit._kv_formats import format_name
from attnkit.hf._cache.layer import PagedLayer
from attnkit.hf._cache.store import KvDtype, RowShape, kv_dtype_named

FORMAT = "attnkit.PagedCache"
VERSION = 1
# The settings that decide what a model's keys and values are, as far as its configuration shows.
_SETTINGS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "layer_types"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "sliding_window", "attention_chunk_size"),
    *("kv_lora_rank", "index_head_dim"),
)
# The attributes in which transformers' layers keep other states, each a dictionary of tensors.
_STATES = ("conv_states", "recurrent_states", "compressed_states", "compression_tails")


def describe_model(config: Any) -> dict[str, Any]:
    text = config.get_text_config(decoder=True)
    given = text.to_dict()
    names = {name: text.attribute_map.get(name, name) for name in _SETTINGS}
    settings = {name: given[own] for name, own in names.items() if own in given}
    settings |= {name: value for name, value in given.items() if "rope" in name or "rotary" in name}
    # Models of one shape differ only in their weights, for which the name has to stand.
    name = pathlib.PurePath(config.name_or_path).name
    return settings | ({"name": name} if name else {})


def _states_of(layer: Any) -> dict[str, torch.Tensor]:
    states = {
        f"{kind}.{name}": x
        for kind in _STATES
        for name, x in getattr(layer, kind, {}).items()
        if x is not None
    }
    return {name: x for name, x in states.items() if _has_state(layer, name)}


def _has_state(layer: Any, name: str) -> bool:
    """A recurrent layer keeps its tensors when it is reset."""
    kind, _, index = name.partition(".")
    return kind.startswith("compress") or bool(
        layer.has_previous_state[int(index)] or int(layer.cumulative_length_linear)
    )


def bytes_of(layer: Any) -> int:
    if isinstance(layer, PagedLayer):
        kv_bytes = layer.kv_bytes
    else:
        kv_bytes = sum(
            x.nbytes for name in ("keys", "values") if (x := getattr(layer, name, None)) is not None
        )
    return kv_bytes + sum(int(x.nbytes) for x in _states_of(layer).values())


def _checksum(description: str, tensors: Mapping[str, torch.Tensor]) -> str:
    checksum = zlib.crc32(description.encode())
    for name, x in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {name_of_dtype(x.dtype)} {list(x.shape)}".encode(), checksum)
        checksum = zlib.crc32(x.flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _names_of(kv_dtype: KvDtype) -> Any:
    return (
        [_names_of(x) for x in kv_dtype]
        if isinstance(kv_dtype, tuple)
        else kv_dtype and format_name(kv_dtype)
    )


def save(path: Any, model: dict[str, Any], kv_dtype: KvDtype, layers: Sequence[Any]) -> None:
    tensors, entries = {}, []
    for index, layer in enumerate(layers):
        if not isinstance(layer, PagedLayer) and type(layer) not in (LinearAttentionLayer, DummyLayer):
            raise ValueError(
                f"PagedCache.save: layer {index} is a {type(layer).__name__}, which the format lacks"
            )
        own = _states_of(layer)
        entry: dict[str, Any] = {
            "length": 0 if isinstance(layer, DummyLayer) else int(layer.get_seq_length())
        }
        if isinstance(layer, PagedLayer):
            contents, shape = layer.contents()
            own |= contents
            if not layer.keeps_step:
                entry["has_own_length"] = True
            if layer.index != index:
                entry["copy_of"] = layer.index  # some models add copies of a layer as they run
            if shape is not None:
                entry |= shape._asdict() | {"dtype": name_of_dtype(shape.dtype)}
        if isinstance(layer, LinearAttentionLayer):
            entry["conv_sizes"] = list(layer.conv_kernel_size.values())
        entries.append(entry)
        for name, x in own.items():
            tensors[f"layers.{index}.{name}"] = x.detach().to(
                "cpu", memory_format=torch.contiguous_format, copy=True
            )
    description = json.dumps({"model": model, "kv_dtype": _names_of(kv_dtype), "layers": entries})
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "cache": description,
        "crc32": _checksum(description, tensors),
    }

    target = pathlib.Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        draft.touch(exist_ok=False)
        mode = (
            (target if target.exists() else draft).stat().st_mode
        )  # safetensors would make the file private
        safetensors.torch.save_file(tensors, draft, metadata)
        draft.chmod(mode)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except safetensors.SafetensorError as error:
        raise OSError(f"PagedCache.save: {path} could not be written: {error}") from None
    finally:
        draft.unlink(missing_ok=True)


def _differences(saved: Any, own: Any, name: str = "") -> list[str]:
    """A setting that only one side has is left out, since transformers adds and renames them."""
    if isinstance(saved, dict) and isinstance(own, dict):
        return [found for key in saved if key in own for found in _differences(saved[key], own[key], key)]
    return [] if saved == own else [f"its {name} is {saved!r}, and the config's is {own!r}"]


class CacheFile:
    """A file that has been read, and found to be whole and for this model."""

    def __init__(self, path: Any, model: dict[str, Any]) -> None:
        self._path = path
        pathlib.Path(path).open("rb").close()  # for Python's own errors
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                self._check_version(metadata)
                # A copy outlives a later save to the same path, and can be changed in place.
                self._tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise self._refusal(f"is damaged, or is no safetensors file: {error}") from None
        if metadata.get("crc32") != _checksum(metadata.get("cache", ""), self._tensors):
            raise self._refusal("is damaged: its checksum does not match")
        with self._as_damage():
            description = json.loads(metadata["cache"])
            found = _differences(description["model"], json.loads(json.dumps(model)))
            self._entries: list[dict[str, Any]] = list(description["layers"])
            self.kv_dtype = kv_dtype_named(description["kv_dtype"])
        if found:
            only_the_name = len(found) == 1 and found[0].startswith("its name ")
            advice = (
                ". If the weights are the same, set config.name_or_path to the first" if only_the_name else ""
            )
            raise self._refusal(f"is for another model: {'; '.join(found)}{advice}")

    def fill(self, layers: list[Any], device: torch.device) -> None:
        layers += [
            copy.deepcopy(layers[x["copy_of"]]) for x in self._entries[len(layers) :] if "copy_of" in x
        ]
        if len(layers) != len(self._entries):
            raise self._refusal(
                f"is for another model: it has {len(self._entries)} layers, and the config {len(layers)}"
            )
        self._tensors = {name: x.to(device) for name, x in self._tensors.items()}
        with self._as_damage():
            self._restore(layers)

    def _restore(self, layers: list[Any]) -> None:
        by_layer: list[dict[str, torch.Tensor]] = [{} for _ in layers]
        for name, x in self._tensors.items():
            _, index, own_name = name.split(".", 2)
            by_layer[int(index)][own_name] = x
        for layer, entry, tensors in zip(layers, self._entries, by_layer, strict=True):
            for name in [name for name in tensors if name.startswith(_STATES)]:
                _restore_state(layer, name, tensors.pop(name), entry)
            if tensors:
                sizes = [entry.get(name) for name in RowShape._fields[:3]]
                shape = RowShape(*sizes, getattr(torch, entry["dtype"])) if "dtype" in entry else None  # type: ignore[call-arg, arg-type]
                if entry.get("has_own_length"):
                    layer.leave_lockstep()
                layer.restore(tensors, shape, entry["length"])

    def _check_version(self, metadata: dict[str, str]) -> None:
        if metadata.get("format") != FORMAT:
            raise self._refusal("is damaged, or holds no PagedCache: its metadata does not name that format")
        version = metadata.get("version", "")
        if version != str(VERSION):
            is_later = version.isdecimal() and int(version) > VERSION
            raise self._refusal(
                f"has format version {version}, but this attnkit reads up to {VERSION}: upgrade attnkit"
                if is_later
                else f"is damaged: its format version is {version!r}"
            )

    @contextlib.contextmanager
    def _as_damage(self) -> Iterator[None]:
        """Another program may write a file that has the right checksum, but breaks the format."""
        try:
            yield
        except torch.cuda.OutOfMemoryError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise self._refusal(f"is damaged: its parts do not agree: {error!r}") from error

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"PagedCache.load: {self._path} {cause}")


def _restore_state(layer: Any, name: str, state: torch.Tensor, entry: dict[str, Any]) -> None:
    kind, _, key = name.partition(".")
    if kind == "conv_states":
        layer.update_conv_state(state, int(key), conv_kernel_size=entry["conv_sizes"][int(key)])
        layer.cumulative_length_linear.fill_(entry["length"])
    elif kind == "recurrent_states":
        layer.update_recurrent_state(state, int(key))
    else:
        getattr(layer, kind)[key] = state
