"""The other settings of recovery, and how an engine ends. Each test has an engine of its own."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import faults
import psutil
import pytest
import safetensors.torch
import torch
from engines import LONG_PROMPT, Engine, leftovers, wait_until
from faults import at
from vllm.config import CompilationMode, KVTransferConfig
from vllm.lora.request import LoRARequest

from chipfork.vllm._scratch import Scratch


@pytest.fixture
def start(model):
    """Also checks that the engine leaves no file or process behind."""
    engines, processes, before = [], [], leftovers()

    def start(settings=None, model=model, **options):
        engines.append(Engine(model, settings, **options))
        supervisor = psutil.Process(engines[-1].supervisor)
        processes.extend([supervisor, *supervisor.children(recursive=True)])
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
    assert psutil.wait_procs(processes, timeout=30)[1] == []
    assert leftovers() - before == set()


@pytest.fixture
def expected(stock_tokens):
    return stock_tokens()


def test_one_rank_keeps_its_weights_and_adapters_until_the_budget_is_spent(
    expected, start, tmp_path
):
    engine = start({"recovery": "weights", "max_restarts": 3}, enable_lora=True, max_loras=2)
    assert engine.generate() == expected
    with engine.without_weight_files():
        assert engine.generate(at(10, ("kill",))) == expected
    assert engine.computed_tokens() > len(LONG_PROMPT)

    adapter, evicted, deleted, removed = (write_adapter(tmp_path, it) for it in (1, 2, 3, 4))
    assert all(map(engine.engine.add_lora, [adapter, evicted, removed, adapter]))
    assert engine.engine.pin_lora(1) and engine.engine.remove_lora(4)
    assert engine.engine.add_lora(deleted)
    shutil.rmtree(deleted.lora_path)
    faults.order("kill", "check_health")
    engine.executor.check_health()
    assert engine.engine.list_loras() == {1}

    def adapted(between_steps):
        engine.clear()
        engine.add("greedy", lora_request=adapter)
        return engine.finish(between_steps)["greedy"]

    assert adapted(at(5, ("kill",))) == adapted(at(None)) != expected["greedy"]

    has_failed = threading.Event()
    engine.executor.register_failure_callback(has_failed.set)
    with pytest.raises(RuntimeError, match="Executor failed. The budget of 3 restarts in 600 s"):
        engine.generate(at(3, ("kill",)))
    assert has_failed.is_set()


def write_adapter(parent, number):
    folder = parent / str(number)
    folder.mkdir()
    config = '{"r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}'
    (folder / "adapter_config.json").write_text(config)
    layer = "base_model.model.model.layers.0.mlp.down_proj"
    shapes = {f"{layer}.lora_A.weight": (8, 256), f"{layer}.lora_B.weight": (128, 8)}
    generator = torch.Generator().manual_seed(number)
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    return LoRARequest(f"adapter {number}", number, str(folder))


def test_repacked_weights_are_read_again(expected, start, capfd, monkeypatch, log):
    cpu = min(os.sched_getaffinity(0))
    monkeypatch.setattr("vllm.envs.VLLM_CPU_OMP_THREADS_BIND", str(cpu), raising=False)
    engine = start(worker_cls="faults.RepackingWorker")
    assert "qkv_proj.weight has been repacked" in "".join(capfd.readouterr())
    assert engine.generate(at(10, ("kill",))) == expected
    assert engine.llm.collective_rpc(lambda _: os.sched_getaffinity(0)) == [{cpu}]

    file = engine.model / "model.safetensors"
    tensors = {name: -tensor for name, tensor in safetensors.torch.load_file(file).items()}
    with engine.without_weight_files():
        safetensors.torch.save_file(tensors, file)
        engine.generate(at(10, ("kill",)))
    assert "The weights' files have changed" in log.text
    assert engine.computed_tokens() > len(LONG_PROMPT)


def test_a_compiled_llama_with_a_measured_kv_cache(start, model, tmp_path, monkeypatch):
    """vLLM runs a Llama through transformers' code. Here Dynamo traces it, without Inductor."""
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("Mistral", "Llama").replace("mistral", "llama"))
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    engine = start(
        model=tmp_path,
        enforce_eager=False,
        compilation_config={"mode": CompilationMode.DYNAMO_TRACE_ONCE, "backend": "eager"},
        kv_cache_memory_bytes=None,
        gpu_memory_utilization=(3 << 30) / psutil.virtual_memory().total,
        num_gpu_blocks_override=128,
    )
    expected = engine.generate()
    with engine.without_weight_files():
        assert engine.generate(at(10, ("kill",))) == expected
    assert engine.computed_tokens() < len(LONG_PROMPT)


def test_embeddings_go_on_until_the_supervisor_dies(start, log, monkeypatch):
    engine = start(runner="pooling")
    assert "Recovery is 'weights', because of a pooling model" in log.text

    def embed():
        prompts = [{"prompt_token_ids": tokens} for tokens in (LONG_PROMPT, [1, 2, 3])]
        return torch.tensor([it.outputs.embedding for it in engine.llm.embed(prompts)])

    faults.order("kill")
    torch.testing.assert_close(embed(), embed(), atol=1e-4, rtol=0)

    # The executor closes itself on another thread, and `shutdown` must wait for that.
    removing, shutting_down, removed = (threading.Event() for _ in range(3))

    def remove_late(scratch, remove=Scratch.remove):
        removing.set()
        shutting_down.wait(60)
        remove(scratch)
        removed.set()

    monkeypatch.setattr(Scratch, "remove", remove_late)
    family = psutil.Process(engine.supervisor).children(recursive=True)
    os.kill(engine.supervisor, signal.SIGKILL)
    assert removing.wait(60) and engine.executor.is_failed
    shutting_down.set()
    engine.executor.shutdown()
    assert removed.is_set()
    assert "supervisor" in log.text
    assert log.text.count("Restarting the ranks") <= 2
    # The supervisor would have removed these files of LLVM's OpenMP.
    for pid in engine.supervisor, *(process.pid for process in family):
        Path(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}").unlink(missing_ok=True)


def test_with_a_connector_outputs_are_aggregated_and_a_death_is_final(start, tmp_path, log):
    connector = KVTransferConfig(
        kv_connector="Connector", kv_connector_module_path="faults", kv_role="kv_producer"
    )
    engine = start(
        tensor_parallel_size=2,
        kv_transfer_config=connector,
        watchdog_config={"dump_dir": str(tmp_path)},
    )
    assert "Recovery is 'off', because of a KV connector" in log.text

    name = engine.add("greedy", max_tokens=1)
    engine.finish()
    faults.Connector.sent.clear()
    engine.step(4)
    # Rank 0 has sent the blocks at once, and rank 1 three steps later.
    assert faults.Connector.sent == [set(), set(), set(), {name}]

    engine.llm.collective_rpc(lambda it: setattr(it.worker, "poll_is_due", time.monotonic() + 0.01))
    wait_until(lambda: engine.llm.collective_rpc(lambda worker: worker.polls) == [1, 1])

    has_failed = threading.Event()
    engine.executor.register_failure_callback(has_failed.set)
    os.kill(engine.pids()[1], signal.SIGKILL)
    assert has_failed.wait(60)
    with pytest.raises(RuntimeError, match="Executor failed.*SIGKILL"):
        engine.executor.check_health()


def test_a_start_removes_what_a_killed_engine_has_left(start, model):
    program = f"""if __name__ == "__main__":
        import engines, os
        from vllm.utils.system_utils import kill_process_tree
        engine = engines.Engine({str(model)!r}, tensor_parallel_size=2)
        kill_process_tree(os.getpid())
    """
    before = leftovers()
    ended = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=False)
    assert ended.returncode == -signal.SIGKILL
    left = {path for path in leftovers() - before if "chipfork-vllm" in str(path)}
    assert left
    for path in leftovers() - before - left:
        path.unlink()

    engine = start()
    assert not left & leftovers()
    live = leftovers()
    start().close()
    assert live <= leftovers()
    assert engine.generate()
