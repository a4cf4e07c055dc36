"""EAGLE, EAGLE-3 and MiMo's predictor in plain PyTorch, with the names of their checkpoints."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from tests.support.runs import edited_copy
from tests.support.tiny import reference_model, save_model


class Layer(nn.Module):
    def __init__(self, config, input_width, has_bias):
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.head_dim = width // config.num_attention_heads
        kv_width = self.head_dim * config.num_key_value_heads
        sizes = {"q": width, "k": kv_width, "v": kv_width}
        self.self_attn = nn.ModuleDict(
            {f"{x}_proj": nn.Linear(input_width, n, has_bias) for x, n in sizes.items()}
            | {"o_proj": nn.Linear(width, width, False)}
        )
        self.mlp = nn.ModuleDict(
            {f"{x}_proj": nn.Linear(width, inner, False) for x in ("gate", "up")}
            | {"down_proj": nn.Linear(inner, width, False)}
        )
        self.post_attention_layernorm, self.rotary = norm(config), LlamaRotaryEmbedding(config)

    def run(self, residual, x):
        q, k, v = (
            self.self_attn[f"{name}_proj"](x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for name in "qkv"
        )
        q, k = apply_rotary_pos_emb(q, k, *self.rotary(x, torch.arange(x.shape[1])[None]))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = residual + self.self_attn.o_proj(mixed.transpose(1, 2).flatten(2))
        y = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(
            nn.functional.silu(self.mlp.gate_proj(y)) * self.mlp.up_proj(y)
        )


def norm(config):
    nn.init.normal_((module := nn.RMSNorm(config.hidden_size, config.rms_norm_eps)).weight, 1, 0.2)
    return module


class Head(nn.Module):
    """`step` takes the states of some tokens and the ids after them. It gives states and logits."""

    def __init__(self, target):
        super().__init__()
        self.config, self.embed = target.config, target.model.embed_tokens.forward
        self.target, self.predict = target.model.forward, target.lm_head.forward
        self.last_layer = lambda: target.model.layers[-1]

    def save(self, target_folder, folder):
        """Returns the model's folder, and the settings that draft with this head."""
        config = json.loads((target_folder / "config.json").read_text()) | self.own_config
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
        self.write(self.state_dict(), folder)
        return target_folder, {"method": type(self).__name__.lower(), "model": str(folder)}


class Eagle(Head):
    def __init__(self, target):
        super().__init__(target)
        width, self.own_config = self.config.hidden_size, {}
        self.fc = nn.Linear(2 * width, width)
        self.layers = nn.ModuleList([Layer(self.config, width, False)])

    def states(self, ids):
        return self.target(ids).last_hidden_state

    def step(self, states, next_ids):
        x = self.fc(torch.cat([self.embed(next_ids), states], -1))
        x = self.layers[0].run(x, x)
        return x, self.predict(x)

    def write(self, tensors, folder):
        torch.save(tensors, folder / "pytorch_model.bin")


class Eagle3(Head):
    def __init__(self, target):
        super().__init__(target)
        config, width = self.config, self.config.hidden_size
        kept = torch.randperm(config.vocab_size)[:300].sort().values
        self.own_config = {"draft_vocab_size": len(kept)}
        count = config.num_hidden_layers
        self.tapped = (2, count // 2, count - 3)  # By their inputs. With none, the last state.
        self.register_buffer("d2t", kept - torch.arange(len(kept)))
        self.register_buffer("t2d", torch.isin(torch.arange(config.vocab_size), kept))
        self.fc, self.midlayer = nn.Linear(3 * width, width, False), Layer(config, 2 * width, False)
        self.midlayer.input_layernorm, self.midlayer.hidden_norm = norm(config), norm(config)
        self.norm, self.lm_head = norm(config), nn.Linear(width, len(kept), False)
        self.lm_head.weight.data = target.lm_head.weight[kept].clone()

    def states(self, ids):
        last = []  # transformers reports this one only after the final norm.
        with self.last_layer().register_forward_hook(lambda *given: last.append(given[-1])):
            outputs = self.target(ids, output_hidden_states=True)
        if not self.tapped:
            return outputs.last_hidden_state
        states = [*outputs.hidden_states[:-1], *last]
        return self.fc(torch.cat([states[i] for i in self.tapped], -1))

    def step(self, states, next_ids):
        layer = self.midlayer
        both = layer.input_layernorm(self.embed(next_ids)), layer.hidden_norm(states)
        x = layer.run(states, torch.cat(both, -1))
        logits = torch.full((*next_ids.shape, self.config.vocab_size), -1e4)
        logits[..., self.t2d] = self.lm_head(self.norm(x))
        return x, logits

    def write(self, tensors, folder):
        save_file(tensors, folder / "model.safetensors")


class Mtp(Head):
    def __init__(self, target):
        super().__init__(target)
        width = self.config.hidden_size
        self.layer = Layer(self.config, width, True)
        self.layer.input_proj = nn.Linear(2 * width, width, False)
        for name in ("input", "token", "hidden", "final"):
            setattr(self.layer, f"{name}_layernorm", norm(self.config))

    def states(self, ids):
        """Before the model's last norm."""
        kept = []
        with self.last_layer().register_forward_hook(lambda *given: kept.append(given[-1])):
            self.target(ids)
        return kept[0]

    def step(self, states, next_ids):
        layer = self.layer
        both = layer.hidden_layernorm(states), layer.token_layernorm(self.embed(next_ids))
        x = layer.input_proj(torch.cat(both, -1))
        x = layer.run(x, layer.input_layernorm(x))
        return x, self.predict(layer.final_layernorm(x))

    def save(self, target_folder, folder):
        edited_copy(
            target_folder,
            folder,
            model_type="mimo",
            attention_bias=True,
            num_nextn_predict_layers=1,
        )
        own = {f"model.mtp_layers.0.{k}": v for k, v in self.layer.state_dict().items()}
        tensors = load_file(target_folder / "model.safetensors") | own
        save_file(tensors, folder / "model.safetensors")
        return folder, {"method": "mtp"}


def make_head(kind, folder):
    """Saves a target in `folder`. Returns it, and a random head for it."""
    layers = {"num_hidden_layers": 7 if kind is Eagle3 else 2}
    save_model(folder, "qwen2" if kind is Mtp else "llama", **layers)
    # As in a trained model, each layer only nudges the state. Else there is no pattern to learn.
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor *= 0.15 / layers["num_hidden_layers"] ** 0.5
    tensors["model.embed_tokens.weight"] *= 5
    save_file(tensors, folder / "model.safetensors")
    target = reference_model(folder).requires_grad_(False)
    return target, kind(target)


def fit(head, target, num_steps=80):
    """To the target's own distributions."""
    optimizer = torch.optim.Adam(head.parameters(), 5e-3)
    for _ in range(num_steps):
        ids = torch.randint(target.config.vocab_size, (16, 16))
        wanted = target(ids).logits[:, 1:].mul(2).softmax(-1)
        logits = head.step(head.states(ids[:, :-1]), ids[:, 1:])[1]
        optimizer.zero_grad()
        (-(wanted * logits.log_softmax(-1) * (logits > -1e3)).sum()).backward()
        optimizer.step()
