"""The manual's recipes for transformers, each held against the same call without it."""

import copy

import torch
from safetensors.torch import load_file

import npu_inductor


def tiny_llama(device):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, eos_token_id=None)
    return transformers.LlamaForCausalLM(config).to(device)


def check_generate(device):
    import transformers

    model, prompt = tiny_llama(device).eval(), torch.tensor([[3, 1, 4]], device=device)
    wanted = model.generate(prompt, max_new_tokens=5)
    config = transformers.CompileConfig(backend="npu_inductor")
    config._compile_all_devices = True
    with npu_inductor.record() as report:
        for _ in range(2):
            got = model.generate(prompt, max_new_tokens=5, cache_implementation="static", compile_config=config)
            assert got.tolist() == wanted.tolist()
    assert len(report.plans) == 1 and not report.fallbacks


def check_trainer(device, folder):
    import transformers

    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (4, 6))]
    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.5}

    def train(model):
        arguments = transformers.TrainingArguments(folder, use_cpu=device == "cpu", report_to=[], **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        assert trainer.args.device.type == device
        trainer.train()
        return {name: weight.cpu() for name, weight in model.state_dict().items()}

    model = tiny_llama(device)
    wanted = train(copy.deepcopy(model))
    model.compile(backend="npu_inductor")
    with npu_inductor.record() as report:
        torch.testing.assert_close(train(model), wanted)
    assert len(report.plans) == 2 and not report.fallbacks
    torch.testing.assert_close(load_file(folder / "checkpoint-2" / "model.safetensors"), wanted)
