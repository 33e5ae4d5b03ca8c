"""A small serving engine in PyTorch, with faults to plant, and the dumps that it can write.

It is built as SGLang's models are, under their names: packed tokens, fused projections, norms that
hand on the residual, and a cache by request. It stands in for what no engine runs on a CPU: FP8 and
NVFP4 products, and Edge-LLM. For the real servers, see servers/.
"""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional


def llama(layers=3, kind="Llama", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 160, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": layers}
    config = getattr(transformers, f"{kind}Config")(**sizes | settings, initializer_range=0.12)
    model = getattr(transformers, f"{kind}ForCausalLM")(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    return model


def prompt(length, seed=1):
    return torch.randint(3, 150, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@dataclass
class Batch:
    input_ids: torch.Tensor
    positions: torch.Tensor
    seq_lens: torch.Tensor
    requests: list  # (name, token count)
    every_logit: bool = False


@dataclass
class Settings:
    dtype: torch.dtype = torch.bfloat16
    faults: dict = field(default_factory=dict)  # name: layer
    linear: object = None  # (name, input) -> output, for a quantized checkpoint

    def has(self, fault, layer):
        return self.faults.get(fault) in (layer, "all")


class Linear(nn.Module):
    def __init__(self, settings, parts):
        super().__init__()
        self.settings, self.names = settings, list(parts)
        weight = torch.cat([part.weight.detach() for part in parts.values()])
        self.weight = nn.Parameter(weight.to(settings.dtype))

    def forward(self, x):
        if self.settings.linear:
            return torch.cat([self.settings.linear(name, x) for name in self.names], -1), None
        return functional.linear(x, self.weight), None


class Norm(nn.Module):
    def __init__(self, settings, source):
        super().__init__()
        self.weight = nn.Parameter(source.weight.detach().to(settings.dtype))
        self.epsilon = source.variance_epsilon

    def forward(self, x, residual=None):
        total = x.float() if residual is None else x.float() + residual.float()
        scaled = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + self.epsilon)
        normed = (scaled * self.weight).to(x.dtype)
        return normed if residual is None else (normed, total.to(x.dtype))


class Rotary(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.size, self.base = config.head_dim, config.rope_parameters["rope_theta"]

    def forward(self, positions, q, k, base=None):
        exponents = torch.arange(0, self.size, 2) / self.size
        angles = positions[:, None, None] / (base or self.base) ** exponents

        def turn(x):
            a, b = x.float().unflatten(-1, (-1, self.size)).chunk(2, -1)
            turned = [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()]
            return torch.cat(turned, -1).flatten(-2).to(x.dtype)

        return turn(q), turn(k)


class Kernel(nn.Module):
    def __init__(self, size, scale):
        super().__init__()
        self.size, self.scale, self.cache = size, scale, {}

    def forward(self, q, k, v, batch):
        results, counts = [], [count for _, count in batch.requests]
        parts = (t.split(counts) for t in (q, torch.stack([k, v], 1), batch.positions))
        for (name, _), queries, new, positions in zip(batch.requests, *parts, strict=True):
            self.cache[name] = torch.cat([self.cache.get(name, new)[: positions[0]], new])
            heads = [
                t.float().unflatten(-1, (-1, self.size)).transpose(0, 1)
                for t in (queries, *self.cache[name].unbind(1))
            ]
            seen = torch.arange(len(self.cache[name])) <= positions[:, None]
            attended = functional.scaled_dot_product_attention(
                *heads, seen, scale=self.scale, enable_gqa=True
            )
            results.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(results).to(q.dtype)


class Attention(nn.Module):
    def __init__(self, settings, source, index, rotary):
        super().__init__()
        self.settings, self.index = settings, index
        named = {f"model.layers.{index}.self_attn.{n}": m for n, m in source.named_children()}
        self.qkv_proj = Linear(settings, dict(list(named.items())[:3]))
        self.o_proj = Linear(settings, dict(list(named.items())[3:4]))
        self.rotary_emb = rotary
        self.attn = Kernel(rotary.size, 1.0 if settings.has("scale", index) else source.scaling)
        self.widths = [part.out_features for part in list(named.values())[:3]]

    def forward(self, x, batch):
        q, k, v = self.qkv_proj(x)[0].split(self.widths, -1)
        late = self.settings.has("position", self.index) and len(x) == len(batch.requests)
        base = 500.0 if self.settings.has("rope", self.index) else None
        q, k = self.rotary_emb(batch.positions + late, q, k, base)
        return self.o_proj(self.attn(q, k, v, batch))[0]


class Gate(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        gate, up = x.float().chunk(2, -1)
        return (self.function(gate) * up).to(x.dtype)


class Mlp(nn.Module):
    def __init__(self, settings, source, index):
        super().__init__()
        path = f"model.layers.{index}.mlp."
        both = {path + "gate_proj": source.gate_proj, path + "up_proj": source.up_proj}
        self.gate_up_proj = Linear(settings, both)
        self.down_proj = Linear(settings, {path + "down_proj": source.down_proj})
        wrong = settings.has("activation", index)
        self.act_fn = Gate(functional.relu if wrong else functional.silu)
        if settings.has("weights", index):
            self.down_proj.weight.data = self.down_proj.weight.data.roll(1, 1)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_up_proj(x)[0]))[0]


class Layer(nn.Module):
    def __init__(self, settings, source, index, rotary):
        super().__init__()
        self.self_attn = Attention(settings, source.self_attn, index, rotary)
        self.mlp = Mlp(settings, source.mlp, index)
        self.input_layernorm = Norm(settings, source.input_layernorm)
        self.post_attention_layernorm = Norm(settings, source.post_attention_layernorm)

    def forward(self, x, residual, batch):
        x, residual = (
            (self.input_layernorm(x), x) if residual is None else self.input_layernorm(x, residual)
        )
        x, residual = self.post_attention_layernorm(self.self_attn(x, batch), residual)
        return self.mlp(x), residual


class Body(nn.Module):
    def __init__(self, settings, source):
        super().__init__()
        table = source.embed_tokens.weight.detach().to(settings.dtype)
        self.embed_tokens = nn.Embedding.from_pretrained(table)
        rotary = Rotary(source.config)
        layers = (Layer(settings, layer, i, rotary) for i, layer in enumerate(source.layers))
        self.layers = nn.ModuleList(layers)
        self.norm = Norm(settings, source.norm)

    def forward(self, input_ids, positions, batch):
        x, residual = self.embed_tokens(input_ids), None
        for layer in self.layers:
            x, residual = layer(x, residual, batch)
        return self.norm(x, residual)[0]


class Logits(nn.Module):
    def __init__(self, settings, head):
        super().__init__()
        self.weight = nn.Parameter(head.weight.detach().to(settings.dtype))

    def forward(self, x, batch):
        ends = torch.tensor([count for _, count in batch.requests]).cumsum(0) - 1
        return functional.linear(x if batch.every_logit else x[ends], self.weight).float()


class Engine(nn.Module):
    def __init__(self, reference, **settings):
        super().__init__()
        self.model = Body(Settings(**settings), reference.model)
        self.logits_processor = Logits(Settings(**settings), reference.lm_head)

    def forward(self, input_ids, positions, batch):
        return self.logits_processor(self.model(input_ids, positions, batch), batch)

    def kernels(self):
        return [module for module in self.modules() if isinstance(module, Kernel)]

    @torch.no_grad()
    def step(self, *requests):
        """Each request is (name, first position, tokens)."""
        ids = torch.tensor([token for *_, tokens in requests for token in tokens])
        positions = torch.cat([first + torch.arange(len(t)) for _, first, t in requests])
        lengths = torch.tensor([first + len(t) for _, first, t in requests])
        counts = [(name, len(tokens)) for name, _, tokens in requests]
        return self(ids, positions, Batch(ids, positions, lengths, counts))

    def generate(self, prompts, steps):
        sequences = [list(tokens) for tokens in prompts]
        requests = [(i, 0, tokens) for i, tokens in enumerate(prompts)]
        for _ in range(steps + 1):
            picks = self.step(*requests).argmax(-1).tolist()
            requests = [(i, len(s), [picks[i]]) for i, s in enumerate(sequences)]
            sequences = [[*s, pick] for s, pick in zip(sequences, picks, strict=True)]
        return sequences


@contextlib.contextmanager
def sglang_dump(engine, folder, rank=0, late=True):
    """Writes passes as SGLang's forward hook does. Releases are `late` with the logits."""
    folder = Path(folder, f"TP{rank}_PP0_Rank{rank}_pid{7 + rank}")
    folder.mkdir(parents=True)
    held = {}

    def write(*_):
        torch.save(dict(held), folder / f"Pass{len(list(folder.iterdir())):05}.pt")
        held.clear()

    def keep(name, inputs, result):
        if name == "model":
            for key in ("input_ids", "seq_lens", "positions"):
                held[f"model.forward_batch_info.{key}"] = getattr(inputs[2], key)
            if late:
                write()
        parts = [t for t in (result if isinstance(result, tuple) else [result]) if t is not None]
        held[name] = parts if len(parts) > 1 else parts[0]

    with contextlib.ExitStack() as hooks:
        for name, module in engine.named_modules(remove_duplicate=False):
            if name == "model" or not any(module.children()):
                hook = lambda _, inputs, result, name=name: keep(name, inputs, result)  # noqa: E731
                hooks.enter_context(module.register_forward_hook(hook))
        if not late:
            hooks.enter_context(engine.register_forward_hook(write))
        yield


def edge_llm_dump(engine, prompts, path, rounds, forced=None, cache_type=None, capacity=64):
    """Writes the engine's side of a few-layer dump. `rounds` gives the tokens that each row commits
    in each round; a row that has ended has None."""
    tensors, sequences = {}, [list(tokens) for tokens in prompts]
    requests = [(i, 0, tokens) for i, tokens in enumerate(prompts)]
    latest = dict(enumerate(engine.step(*requests)))
    for number, counts in enumerate([[0] * len(prompts), *rounds]):
        rows = [i for i, count in enumerate(counts) if count is not None]
        for i in rows:
            for _ in range(counts[i]):
                done = len(sequences[i]) - len(prompts[i])
                token = forced[i][done] if forced else int(latest[i].argmax())
                latest[i] = engine.step((i, len(sequences[i]), [token]))[0]
                sequences[i].append(token)
        logits = torch.stack([latest[i] for i in rows])
        lengths = torch.tensor([len(sequences[i]) for i in rows])
        own = {"logits": logits, "context_lengths": lengths.int()}
        own["generated_token_ids"] = logits.argmax(-1).int()
        for layer, kernel in enumerate(engine.kernels()):
            caches = [kernel.cache[i].unflatten(-1, (-1, kernel.size)) for i in rows]
            padded = [
                functional.pad(c, (0, 0) * 3 + (0, capacity - len(c)), value=7) for c in caches
            ]
            cache = torch.stack(padded).permute(0, 2, 3, 1, 4).contiguous()
            own[f"layer_{layer}.kv"] = (cache * 4).to(cache_type) if cache_type else cache
        tensors |= {f"round_{number}.{name}": tensor for name, tensor in own.items()}
    save_file(tensors, path, {"provider": "tensorrt-edge-llm"})
    return path


@torch.no_grad()
def edge_llm_golden(model, prompts, path, rounds):
    """Writes the golden side, and returns its generated tokens."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(tokens)) + tokens for tokens in prompts])
    mask = torch.tensor([[0] * (width - len(tokens)) + [1] * len(tokens) for tokens in prompts])
    tensors, picks, past = {"input_ids": ids, "attention_mask": mask}, [], None
    for number in range(rounds + 1):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.size(1) :]
        result = model(ids, mask, positions, past, use_cache=True)
        past, ids = result.past_key_values, result.logits[:, -1:].argmax(-1)
        tensors[f"round_{number}.logits"] = result.logits[:, -1:].contiguous()
        for index, layer in enumerate(past.layers):
            tensors[f"round_{number}.layer_{index}.key"] = layer.keys.contiguous().clone()
            tensors[f"round_{number}.layer_{index}.value"] = layer.values.contiguous().clone()
        picks.append(ids)
        mask = functional.pad(mask, (0, 1), value=1)
    tensors["generated_ids"] = torch.cat(picks[:-1], 1)
    save_file(tensors, path, {"num_layers": str(len(past.layers)), "padding_side": "left"})
    return tensors["generated_ids"].tolist()
