"""The baselines of the Transformer and SmolVLM. Their state is each layer's keys and values, which grow by a step."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from caption_jax.bench.baselines.captioner import BaselineCaptioner, TensorTuple
from caption_jax.bench.baselines.layers import Tensors


class _CachedCaptioner(BaselineCaptioner):
    """One method processes `[image, caption, step, width]` for both teacher forcing and decoding."""

    def _run_decoder(self, memory: Tensors, cache: TensorTuple, words: Tensor) -> tuple[TensorTuple, Tensor]:
        """Return the extended cache, which is empty in teacher forcing, and the final states."""
        raise NotImplementedError

    def recur(self, memory: Tensors, state: TensorTuple, word: TensorTuple) -> tuple[TensorTuple, TensorTuple, Tensors]:
        """See `BaselineCaptioner.recur`."""
        state, hidden = self._run_decoder(memory, state, word[0][:, :, None])
        return state, (hidden[:, :, 0],), {}

    def teacher_force(
        self, memory: Tensors, state: TensorTuple, inputs: Tensor, locations: Tensor | None
    ) -> tuple[TensorTuple, Tensors]:
        """See `BaselineCaptioner.teacher_force`. All steps run in parallel."""
        hidden = self._run_decoder(memory, (), self.embed(inputs.permute(1, 2, 0))[0])[1]
        return (hidden.permute(2, 0, 1, 3),), {}


def _split_heads(states: Tensor, head_count: int) -> Tensor:
    return states.unflatten(-1, (head_count, -1)).transpose(-2, -3)


def _extend_cache(cache: TensorTuple, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return (torch.cat([cache[0], keys], -2), torch.cat([cache[1], values], -2)) if cache else (keys, values)


class Transformer(_CachedCaptioner):
    """The baseline of `caption_jax.models.Transformer`."""

    def list_compiled_methods(self) -> tuple[str, ...]:
        """See `BaselineCaptioner.list_compiled_methods`."""
        return ("encode", "teacher_force")

    def _normalize_states(self, name: str, states: Tensor) -> Tensor:
        scale, bias = (self.weights[f"{name}/{key}"] for key in ("scale", "bias"))
        return functional.layer_norm(states, states.shape[-1:], scale, bias, 1e-6)

    def _project_states(self, name: str, states: Tensor) -> Tensor:
        return self.apply_dense(name, self._normalize_states(f"{name}_norm", states))

    def _add_update(self, name: str, states: Tensor, inputs: Tensor) -> Tensor:
        return states + self.apply_dropout(self.apply_dense(name, inputs), self.config.dropout)

    def _apply_layer(
        self, name: str, states: Tensor, cache: TensorTuple, regions: TensorTuple
    ) -> tuple[Tensor, TensorTuple]:
        heads = self.config.heads
        projected = self._project_states(f"{name}/projections", states).chunk(3, -1)
        queries, keys, values = (_split_heads(part, heads) for part in projected)
        keys, values = _extend_cache(cache, keys, values)
        attended = functional.scaled_dot_product_attention(
            queries.flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1), is_causal=bool(regions) and not cache
        )
        states = self._add_update(f"{name}/output", states, attended.transpose(1, 2).reshape(states.shape))
        if regions:
            queries = _split_heads(self._project_states(f"{name}/query", states).flatten(1, 2), heads)
            attended = functional.scaled_dot_product_attention(queries, regions[0], regions[1])
            states = self._add_update(f"{name}/cross_output", states, attended.transpose(1, 2).reshape(states.shape))
        expanded = functional.gelu(self._project_states(f"{name}/expand", states), approximate="tanh")
        return self._add_update(f"{name}/contract", states, expanded), (keys, values)

    def encode(self, features: Tensors) -> tuple[Tensors, TensorTuple]:
        """See `BaselineCaptioner.encode`."""
        config, regions = self.config, self.project_features("inputs/regions", features["regions"])[:, None]
        memory = {"summary": regions.mean(2, keepdim=True)}
        for index in range(config.encoder_layers):
            regions = self._apply_layer(f"region_layers_{index}", regions, (), ())[0]
        regions = self._normalize_states("region_norm", regions[:, 0])
        for index in range(config.decoder_layers):
            for name, part in zip("kv", self.apply_dense(f"memories_{index}", regions).chunk(2, -1), strict=True):
                memory[f"{name}{index}"] = _split_heads(part, config.heads).contiguous()
        empty = regions.new_zeros(len(regions), config.heads, 0, config.width // config.heads)
        return memory, (empty,) * (2 * config.decoder_layers)

    def embed(self, tokens: Tensor) -> TensorTuple:
        """See `BaselineCaptioner.embed`."""
        return (self.apply_embedding("words", tokens),)

    def _run_decoder(self, memory: Tensors, cache: TensorTuple, words: Tensor) -> tuple[TensorTuple, Tensor]:
        step_count, width = words.shape[2:]
        positions = torch.arange(step_count, device=words.device)[:, None] + (cache[0].shape[-2] if cache else 0)
        channels = torch.arange(width, device=words.device)
        angles = positions * 1e-4 ** (channels // 2 * 2 / width) + channels % 2 * (torch.pi / 2)
        states = self.apply_dropout(words + 0.3 * angles.sin().to(self.dtype) + memory["summary"], self.config.dropout)
        extended: TensorTuple = ()
        for index in range(self.config.decoder_layers):
            regions = memory[f"k{index}"], memory[f"v{index}"]
            states, pair = self._apply_layer(f"word_layers_{index}", states, cache[2 * index : 2 * index + 2], regions)
            extended += pair if cache else ()
        return extended, states

    def readout(self, output: TensorTuple) -> Tensor:
        """See `BaselineCaptioner.readout`."""
        return super().readout((self._normalize_states("output_norm", output[0]),))


class SmolVLM(_CachedCaptioner):
    """The baseline of `caption_jax.models.SmolVLM`. For inference, the adapters are merged into the matrices."""

    compiles_decoder = False

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._base_by_dtype: dict[torch.dtype, Tensors] = {}

    def list_compiled_methods(self) -> tuple[str, ...]:
        """See `BaselineCaptioner.list_compiled_methods`. One layer is compiled, and all layers reuse it."""
        return ("apply_layer",)

    def load_variables(self, variables: Tensors, dtype: torch.dtype) -> None:
        """See `Baseline.load_variables`. The frozen weights are cast only once, and keep `nn.Linear`'s layout."""
        super().load_variables(variables, dtype)
        if dtype not in self._base_by_dtype:
            names = [name for name in self.weights if name.startswith("layers/") or name in ("norm", "logits")]
            self._base_by_dtype[dtype] = {
                name: (self.weights[name] if "norm" in name else self.weights[name].mT).to(dtype) for name in names
            }
            self._epsilon = float(self.weights["epsilon"])
        self.weights |= self._base_by_dtype[dtype]
        stacked = {name.removeprefix("layers/"): value for name, value in self.weights.items() if "layers/" in name}
        for name in ("projections", "output"):
            down, up = self.config.lora_scale * self.weights[f"{name}_down"], self.weights[f"{name}_up"]
            stacked |= {f"{name}_down": down, f"{name}_up": up} if self.training else {name: stacked[name] + down @ up}
        self._layers = [dict(zip(stacked, layer, strict=True)) for layer in zip(*stacked.values(), strict=True)]

    def _normalize_states(self, states: Tensor, scale: Tensor) -> Tensor:
        return functional.rms_norm(states, scale.shape, scale, self._epsilon)

    def apply_layer(
        self, weights: Tensors, states: Tensor, rotation: TensorTuple, cache: TensorTuple, prefix: TensorTuple
    ) -> tuple[Tensor, TensorTuple]:
        """Apply one layer.

        Args:
            weights: The layer's weights.
            states: `[image, caption, step, width]`.
            rotation: The cosines and sines of the steps' positions, each `[step, depth]`.
            cache: The keys and values of the earlier steps, each `[image, caption, head, step, depth]`, or nothing.
            prefix: The keys and values of the image and the prompt, each `[image, head, token, depth]`, or nothing.

        Returns:
            The new states, and the keys and values of all steps.
        """

        def project_states(inputs: Tensor, name: str) -> Tensor:
            update = inputs @ weights[f"{name}_down"] @ weights[f"{name}_up"] if f"{name}_up" in weights else None
            return inputs @ weights[name] if update is None else (inputs @ weights[name]).add_(update)

        (image_count, caption_count, step_count, width), depth = states.shape, rotation[0].shape[-1]
        projected = project_states(self._normalize_states(states, weights["attention_norm"]), "projections")
        head_count = (projected.shape[-1] - width) // (2 * depth)
        heads = _split_heads(projected, projected.shape[-1] // depth)
        unrotated, values = heads[:, :, :-head_count], heads[:, :, -head_count:]
        rotated = torch.addcmul(unrotated * rotation[0], unrotated.roll(depth // 2, -1), rotation[1])
        queries, (keys, values) = rotated[:, :, :-head_count], _extend_cache(cache, rotated[:, :, -head_count:], values)
        if prefix:
            rows = queries.reshape(image_count, caption_count, head_count, -1, depth) * depth**-0.5
            scores = rows @ keys.mT
            if not cache:
                is_future = torch.ones(step_count, step_count, dtype=torch.bool, device=states.device).triu(1)
                scores = scores.masked_fill(is_future.repeat(width // depth // head_count, 1), -1e9)

            def multiply_prefix(rows: Tensor, matrices: Tensor) -> Tensor:
                return (rows.transpose(1, 2).flatten(2, 3) @ matrices).unflatten(2, (caption_count, -1)).transpose(1, 2)

            probabilities = torch.cat([scores, multiply_prefix(rows, prefix[0].mT)], -1).softmax(-1)
            own, shared = probabilities.split([keys.shape[-2], prefix[0].shape[-2]], -1)
            attended = (own @ values + multiply_prefix(shared, prefix[1])).reshape(queries.shape)
        else:
            attended = functional.scaled_dot_product_attention(
                queries[:, 0], keys[:, 0], values[:, 0], is_causal=True, enable_gqa=True
            )
        states = states + project_states(attended.transpose(-2, -3).reshape(states.shape), "output")
        expanded = project_states(self._normalize_states(states, weights["feed_forward_norm"]), "expand")
        gates, inputs = expanded.chunk(2, -1)
        return states + project_states(functional.silu(gates) * inputs, "contract"), (keys, values)

    def _compute_rotation(self, start: int, count: int) -> TensorTuple:
        frequencies = self.weights["frequencies"]
        angles = torch.arange(start, start + count, device=frequencies.device)[:, None] * frequencies
        cosines, sines = angles.cos().to(self.dtype), angles.sin().to(self.dtype)
        return torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)

    def encode(self, features: Tensors) -> tuple[Tensors, TensorTuple]:
        """See `BaselineCaptioner.encode`."""
        regions = features["regions"]
        memory: Tensors = {}
        before, after = (
            self.embed(self.weights[name])[0].expand(len(regions), -1, -1) for name in ("before_image", "after_image")
        )
        states = torch.cat([before, regions, after], 1)[:, None]
        rotation = self._compute_rotation(0, states.shape[2])
        for index, weights in enumerate(self._layers):
            states, (keys, values) = self.apply_layer(weights, states, rotation, (), ())
            memory |= {f"k{index}": keys[:, 0].contiguous(), f"v{index}": values[:, 0].contiguous()}
        return memory, (memory["k0"][:, :, :0],) * len(memory)

    def embed(self, tokens: Tensor) -> TensorTuple:
        """See `BaselineCaptioner.embed`."""
        return (functional.embedding(tokens, self.weights["embeddings"]).to(self.dtype),)

    def _run_decoder(self, memory: Tensors, cache: TensorTuple, words: Tensor) -> tuple[TensorTuple, Tensor]:
        start = memory["k0"].shape[-2] + (cache[0].shape[-2] if cache else 0)
        states, rotation = words, self._compute_rotation(start, words.shape[2])
        extended: TensorTuple = ()
        for index, weights in enumerate(self._layers):
            prefix = memory[f"k{index}"], memory[f"v{index}"]
            states, pair = self.apply_layer(weights, states, rotation, cache[2 * index : 2 * index + 2], prefix)
            extended += pair if cache else ()
        return extended, states

    def readout(self, output: TensorTuple) -> Tensor:
        """See `BaselineCaptioner.readout`."""
        return self._normalize_states(output[0], self.weights["norm"]) @ self.weights["logits"]
