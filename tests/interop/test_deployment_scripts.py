"""`--deployment` on launch lines, scripts and engines' YAML files."""

import json
import shutil
import subprocess

import pytest

from testbed.errors import InputError
from testbed.interop.importers.deployments.layering import with_deployment
from testbed.interop.importers.deployments.shell import Script

MODEL = "meta-llama/Llama-3.1-8B"
MOE = "Qwen/Qwen3.6-35B-A3B"


@pytest.fixture
def read(tmp_path):
    def read(text, command="sim", **given):
        path = tmp_path / "deployment"
        path.write_text(text, newline="")
        return with_deployment(command, {"deployment": path, **given})

    return read


def has(values, **expected):
    assert {name: values.get(name) for name in expected} == expected


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    "script",
    [
        """A='x  y'; show $A "$A" '$A' a$A"b" \\$A "" a#b # comment""",
        """A=; show "${A:-one two}" ${A-unset} ${B:=3} $B ${B:+--flag} ${C:+--flag} "${C:-${B}k}" $((B * 2 + 1))""",
        """show --a \\\n  '{"b": 1}' "{\\"c\\": \\"d\\"}" \\\n  `# why` \\\n  last 2>&1 </dev/null""",
        """A=(--a "b c"\n # note\n --d)\nA+=(e)\nshow "${A[@]}" "$@" z""",
        """A=1 B=$A\nexport C="$B$B"; C+=2\nmain() {\n  local D=${1:-4}\n  show $C $D\n}\nmain""",
        """no() { show; }\nfunction f {\nA=$1; shift\nshow $A "$@" ${3:-z} "$*"\n}\ng() { f a "$1" c; }\ng 'b b'""",
        """A=1 B=2\nf() { local A=3 C=4; B=5; }\nf\n(A=6; true)\n( B=7 )\nshow $A $B ${C:-unset}""",
    ],
)
def test_words_are_those_that_bash_gives(script):
    shown = subprocess.run(
        [shutil.which("bash"), "-c", 'show() { printf "%s\\0" "$@"; }\n' + script],
        capture_output=True,
        text=True,
        env={},
        check=True,
    )
    (words,) = [command.words[1:] for command in Script(script, {}).commands() if command.words[0] == "show"]
    assert words == shown.stdout.split("\0")[:-1]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    "script",
    [
        "show a; exit 0\nshow b",
        "exec true\nshow a",
        "exec 200>/dev/null\nexec 2> >(cat) 2>&1\nshow a",
        "exec true &\nshow a; exit | cat; show b; (show c; exit; show d); show e",
        "{ exit; } &\nshow a\n{ show b; exit; }\nshow c",
        "cd . || exit 1\ncd . || { echo; exit 1; }\ncd . ||\n exit\nshow a",
        "die() { exit 1; }\ncd . || die\ndie &\nshow a\ndie\nshow b",
        "f() { show a; return; show b; }\nf\nshow c",
        "f() {\n if cd .; then return; fi\n exit\n}\nf; show a",
        "if cd .; then show a; exit; show b; else exit 1; fi\nshow c",
        "if ! cd .; then exit 1; fi\nshow a",
        "if false; then show a; elif true; then show b; else show c; fi; show d",
        "false && show a; true || show b; false && show c || show d; ! true && show e",
        'A=no\nif [ "$A" = yes ]; then show a; fi\n[[ $A != yes ]] && show b\ntest -z "$A" && show c',
        "N=1\nif [ $N -gt 1 ]; then N=5; show a; fi\nshow $N",
        "A=b\ncase $A in\na) show a;;\nexit|b) show b;;\n*) show c; exit;;\nesac\nshow d",
        "case b in a) show a;; (b) show b;& c) show c;; esac; show d",
        "case $(echo a) in a) exit;; *) exit 1;; esac; show a",
        'false && A=1\nshow a\ntrue || "$@"\nshow b\nfalse && # why\n\nshow c',
        "case ${1:-} in '') show a;; esac\ncase b\nin b) show b\nesac",
        "while false; do show a; done; until true; do show b; done; show c",
        "while true; do show a; break; show b; done; show c",
        "for i in 1 2 3; do show a; continue; show b; done; show c",
        "for i in 1 2 3; do show a; break; done; for i in 1 2; do show b; exit; done; show c",
    ],
)
def test_the_commands_are_those_that_bash_runs(script):
    shown = subprocess.run(
        [shutil.which("bash"), "-c", "show() { echo $1; }\n" + script], capture_output=True, text=True, check=False
    )
    commands = [command for command in Script(script, {}).commands() if command.words[0] == "show"]
    assert [command.words[1] for command in commands for _ in range(command.repeats)] == shown.stdout.split()


@pytest.mark.parametrize(
    ("text", "replicas"),
    [
        ("SERVE 1 &\nwait\nexit\nSERVE 2\n --old-flag", 1),
        ("exec SERVE 1\nSERVE 2", 1),
        ("TWO=0\nSERVE 1 &\nif [ $TWO = 1 ]; then SERVE 2; fi", 1),
        ('[ -z "${MODE:-}" ] && exit 1\nSERVE 1 &\nSERVE 2', 2),
        ('if [ "${NODE_RANK:-0}" = 0 ]; then exec SERVE 1; else exec SERVE 2; fi\nSERVE 3', 2),
        ("while true; do SERVE 1; done &\nSERVE 2", 2),
    ],
)
def test_only_servers_that_can_start_are_counted(read, text, replicas):
    has(read(text.replace("SERVE", f"vllm serve {MODEL} --port")), replicas=replicas)


@pytest.mark.parametrize(
    "text",
    [
        f"vllm serve {MODEL} -tp 2 --max-num-seqs 64 --max-model-len 8192",
        f'[Unit]\nDescription=vllm serve\n[Service]\nEnvironment="ARGS=-tp 2" N=64\nExecStart=vllm serve old\n'
        f"ExecStart=\nExecStartPre=vllm serve old\nExecStart=-/opt/bin/vllm serve {MODEL} $ARGS \\\n; why\n"
        " --max-num-seqs=${N} --max-model-len 8K --port %i",
        f'FROM vllm/vllm-openai AS base\nCMD ["old"]\nFROM base\nRUN vllm serve old\nCMD ["{MODEL}", "-tp", "2", \\\n'
        ' # why\n "--max-num-seqs", "64", "--max-model-len", "8K"]',
        f'ARG TP=2\nFROM python\nARG TP\nENV SIZE=$TP \\\n N="64"\nENV LEN 8K\nCMD ["--enforce-eager"]\n'
        f"ENTRYPOINT exec vllm serve {MODEL} -tp $SIZE --max-num-seqs $N --max-model-len $LEN",
        f'FROM python\nCMD ["--max-num-seqs", "64", "--max-model-len", "8K"]\nRUN <<EOF\nfrom a import b\nEOF\n'
        f'ENTRYPOINT ["vllm", "serve", "{MODEL}", "-tp", "2"]',
        f"vllm serve {MODEL} \\\r\n --tensor_parallel_size=2 \\ \r\n --max_num_seqs=64 --max-model-len 8K\r\n",
        f"python3 -m vllm.entrypoints.openai.api_server --model {MODEL} --tensor-parallel 2 --max-num-seqs 1 "
        "--max-num-seqs 64 --max-model-len 8.192k",
        f"#!/bin/bash\nset -eu\n# vllm serve old -tp 8\nM={MODEL}\nexport TP=${{TP:-2}}\necho vllm serve $M\n"
        'X="--max-num-seqs 64"\nnohup /opt/bin/vllm serve "$M" -tp $TP $X --max-model-len 8192 >log 2>&1 &\nwait',
        f"sudo docker run -d --rm --gpus all -p 8000:8000 --ipc=host -v ~/.cache:/root/.cache --name vllm "
        f"vllm/vllm-openai:latest --model {MODEL} -tp 2 --max-num-seqs 64 --max-model-len 8192",
        f"docker run -e N=64 --entrypoint bash mine -c 'vllm serve {MODEL} -tp 2 --max-num-seqs $N "
        "--max-model-len 8192'",
        f"vllm serve {MODEL} --device cuda -tp 2 --max-num-seqs 64 --max-model-len 8192 2>&1 | tee -a /tmp/log",
        f"cat <<EOF | tee c.yaml\nmax-num-seqs: 64\nEOF\nvllm serve {MODEL} -tp 2 --max-model-len 8K --config c.yaml",
        f'old() {{ vllm serve {MODEL}; }}\nnew() {{ vllm serve {MODEL} -tp $1 --max-num-seqs 64 "$2" 8K; new; }}\n'
        "new 2 --max-model-len",
        f'up() {{ vllm serve {MODEL} -tp 2 --max-num-seqs 64 --max-model-len 8K; }}\nmain() {{ up; }}\n"$@"',
        f"up() {{ vllm serve {MODEL} -tp 2 --max-num-seqs 64 --max-model-len 8K; }}\n"
        "case $1 in\nstart) up;;\nrestart) pkill vllm; up;;\nesac",
        f"vllm serve --port 1 {MODEL} --trust-remote-code -tp 2 --max-num-seqs 64 --max-model-len 8192",
        f"model: {MODEL}\ntensor-parallel-size: 2\nmax_num_seqs: 64\nmax-model-len: 8K\nenforce-eager: false\n",
        f"cat > c.yaml <<EOF\nmax-num-seqs: 1\ntensor-parallel-size: 2\nmax-model-len: 8192\nEOF\n"
        f"vllm serve {MODEL} --max-num-seqs 64 --config c.yaml",
    ],
)
def test_each_spelling_gives_the_same_server(read, text, monkeypatch):
    monkeypatch.setenv("TP", "8")
    values = read(text)
    has(values, model=MODEL, tensor_parallel_size=2, max_num_seqs=64, max_model_len=8192, replicas=1)
    assert not values.get("enforce_eager")


def test_nothing_is_run_and_an_unknown_value_is_named(read, tmp_path):
    text = f"N=$(touch {tmp_path}/ran)\nvllm serve {MODEL} -tp $N --port $PORT"
    with pytest.raises(InputError, match=r"line 2: -tp depends on a command's output.*--tensor-parallel-size"):
        read(text)
    has(read(text, tensor_parallel_size=4), tensor_parallel_size=4, extra_args=None, engine_env=None)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vllm serve $MODEL", r"the model depends on \$MODEL"),
        (f"vllm serve {MODEL} --trust-remote-code $EXTRA", r"list of flags depends on \$EXTRA"),
        (f"if [ -f x ]; then N=1; else N=2; fi\nvllm serve {MODEL} -tp $N", r"depends on \$N"),
        (f"vllm serve {MODEL}\n  -tp 4", "line 2 starts with a flag"),
        (f"vllm serve {MODEL} &\nvllm serve {MOE}", "two unrelated servers: line 1 and line 2"),
        (f"vllm serve {MODEL} --config gone.yaml", "gone.yaml.*beside"),
        ("vllm serve /models/llama", "not on this machine. Give --model"),
        (f"vllm serve {MODEL} --max-num-seqs many", "not a whole number"),
        (f"vllm serve {MODEL} --x 'open", "never closed"),
        ("ls -l", "starts no server"),
        (f"up() {{ vllm serve {MODEL}; }}\nexit\nup", "starts no server"),
        (f"[Service]\nEnvironment=N=2\nEnvironmentFile=gone\nExecStart=vllm serve {MODEL} -tp $N", r"depends on \$N"),
        (f'A=(-tp 2)\n[ -n "$E" ] && A+=(--enforce-eager)\nvllm serve {MODEL} "${{A[@]}}"', r"depends on \$A"),
        *(
            (f"N=2\n{change}\nvllm serve {MODEL} -tp $N", r"depends on \$N")
            for change in ("read N", "((N *= 2))", "let N=4", "probe || N=4", "lspci | grep -q H100 && cd && N=4")
        ),
        (f"if [ -n $A ]; then\nvllm serve {MODEL}\nelse\nvllm serve {MODEL}\nfi", "line 2 and line 4.*default port"),
        (f"for run in 1 2; do vllm serve {MODEL} --port 9 & pkill vllm; done", "several servers on port 9"),
        (f"export CUDA_VISIBLE_DEVICES=3\nvllm serve {MODEL} --port 1 &\nvllm serve {MODEL} --port 2", "on GPU 3"),
        (f"docker run -p 80:8000 vllm/vllm-openai {MODEL}\n" * 2, "on port 80"),
        (f"docker run --gpus '\"device=0,1\"' vllm/vllm-openai {MODEL}\n" * 2, "on GPU 0"),
        ("".join(f"f{n}() {{ f{n + 1}; f{n + 1}; }}\n" for n in range(30)) + "f0", "over 1,000 times"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_unmodelled_flags_pass_through_and_those_that_matter_are_named(read):
    extra = ["--served-model-name", "a", "b", "--cpu-offload-gb=4", "-cc.mode", "3", "--frobnicate"]
    extra += ["--kv-cache-dtype", "nvfp4"]
    values = read(f"VLLM_ATTENTION_BACKEND=FLASHINFER vllm serve {MODEL} {' '.join(extra)}", gpu="h100")
    assert values["extra_args"] == extra
    speed, unknown = values["deployment_warnings"]
    assert speed.endswith("--cpu-offload-gb, -cc.mode, --kv-cache-dtype, VLLM_ATTENTION_BACKEND.")
    assert unknown.endswith(": --frobnicate.")


def test_the_default_gpu_is_not_taken_in_silence(read):
    assert "names no GPU" in read(f"vllm serve {MODEL}")["deployment_warnings"][0]


@pytest.mark.parametrize(
    "text",
    [
        "export HF_TOKEN=SESAME\nvllm serve M --api-key SESAME also-SESAME --hf-token=SESAME",
        "export K=SESAME\nvllm serve M --api-key $K",
        "vllm serve M --api-key SESAME --served-model-name SESAME",
        "vllm serve M --api_key -SESAME --ssl-keyfile-password SESAME --x.secretKey SESAME",
        "export PROXY=http://me:SESAME@proxy\nvllm serve M --otlp-traces-endpoint 'https://me:SESAME@h/?token=SESAME'",
        """vllm serve M --model-loader-extra-config '{"s3": {"secret_access_key": "a SESAME"}}'""",
        "docker run -e HUGGING_FACE_HUB_TOKEN=SESAME -e DB_PASS=SESAME vllm/vllm-openai M",
        "MY_TOKEN=SESAME\nvllm serve M --max-num-seqs $MY_TOKEN",
        "vllm serve https://me:SESAME@host/model",
        "export ARGS='--seed 1 --hf-token SESAME'\nvllm serve M",
        "export ALERTS=https://hooks.slack.com/services/T1/B2/SESAME\nvllm serve M",
        "export LICENSE=9f8eSESAME7d6c5b4a39281706\nvllm serve M",
        "vllm serve M --enforce-eager SESAME",
        "[Service]\nEnvironment=HF_TOKEN=SESAME\nExecStart=vllm serve M --api-key ${HF_TOKEN}",
        "FROM vllm/vllm-openai\nENV HF_TOKEN SESAME\nCMD vllm serve M --api-key $HF_TOKEN",
        "model: M\napi-key: SESAME",
        "model: M\napi-key: *SESAME",
        "model: M\napi-key: !!bool SESAME",
    ],
)
def test_no_secret_is_kept_or_shown(read, text):
    try:
        shown = json.dumps(read(text.replace(" M", f" {MODEL}", 1) if "SESAME@host" not in text else text))
    except InputError as error:
        shown = str(error)
    assert "SESAME" not in shown


def test_a_secret_becomes_a_reference(read):
    values = read(f"HF_TOKEN=abc MAX_TOKEN_LEN=4 vllm serve {MODEL} --api-key def --long-prefill-token-threshold 64")
    has(values, extra_args=["--api-key", "${API_KEY}"], long_prefill_token_threshold=64)
    assert values["engine_env"] == {"API_KEY": None, "HF_TOKEN": None, "MAX_TOKEN_LEN": "4"}


def test_each_of_several_keys_has_a_reference(read):
    has(read(f"vllm serve {MODEL} --api-key one two"), extra_args=["--api-key", "${API_KEY}", "${API_KEY_2}"])


@pytest.mark.parametrize(
    "text",
    [
        "start() { CUDA_VISIBLE_DEVICES=$1 SERVE --port 800$1 & }\nstart 0\nstart 1",
        "start() { SERVE --port $1 & }\nexport CUDA_VISIBLE_DEVICES=0\nstart 1\nCUDA_VISIBLE_DEVICES=1 start 2",
        "ssh a SERVE &\nssh b SERVE",
        "case $NODE in\n1) SERVE;;\n2) SERVE;;\nesac",
        "SERVE --host 10.0.0.1\nSERVE --host 10.0.0.2",
        "docker run -p 1:8000 --gpus device=0 mine SERVE\ndocker run -p 2:8000 --gpus device=1 mine SERVE",
    ],
)
def test_servers_with_their_own_ports_and_gpus_are_replicas(read, text):
    has(read(text.replace("SERVE", f"vllm serve {MODEL}")), replicas=2)


def test_a_value_that_is_not_modelled_yields_to_a_flag(read):
    text = f"vllm serve {MODEL} --kv-cache-dtype nvfp4 -q bitsandbytes"
    has(read(text, kv_cache_dtype="auto", quantization="none"), extra_args=None)


def test_data_parallel_ranks_share_experts_only_if_there_are_any(read):
    has(read(f"vllm serve {MODEL} -dp 4"), replicas=4, attn_dp_size=None, router=None)
    has(read(f"vllm serve {MOE} -dp 4"), replicas=4, attn_dp_size=4, enable_expert_parallel=None)
    has(read(f"vllm serve {MOE} -dp 4", replicas=2), replicas=2, attn_dp_size=2)
    in_loop = read(f"for i in 0 1 2; do vllm serve {MOE} -tp 2 -ep --port 800$i & done")
    has(in_loop, replicas=3, attn_dp_size=1, enable_expert_parallel=True, router="round-robin")


def test_the_nodes_of_one_server_count_once(read):
    line = f"vllm serve {MODEL} -tp 4 -pp 2 --nnodes 2 --master-addr $HEAD --node-rank"
    has(read(f"{line} 0\n{line} 1 --headless"), replicas=1, gpus_per_node=4, extra_args=None)


def test_speculation_needs_an_acceptance_rate(read):
    text = f"vllm serve {MODEL} --speculative-config.method ngram --speculative-config.num_speculative_tokens 3"
    assert "acceptance_rate" in read(text, gpu="h100")["deployment_warnings"][0]
    config = read(text, speculative_config="acceptance_rate=0.6")["speculative_config"]
    assert config == {"method": "ngram", "num_speculative_tokens": "3", "acceptance_rate": "0.6"}


def test_a_pool_in_bytes_and_throughput_mode(read):
    values = read(f"vllm serve {MODEL} --kv-cache-memory-bytes 8G --performance-mode throughput", gpu="h100")
    # A token takes 128 KiB, a block has 64 tokens, and vLLM keeps one block.
    has(values, num_blocks=1023, max_num_batched_tokens=16_384, max_num_seqs=2048)


def test_sglang_counts_over_all_ranks(read):
    values = read(
        f"python -m sglang.launch_server --model {MOE} --tp 8 --dp 4 --enable-dp-attention --ep 8 --mem-frac 0.8 "
        "--chunked-prefill-size 8192 --max-running-requests 256 --disable-radix-cache --enable-mixed-chunk"
    )
    has(values, engine="sglang", tensor_parallel_size=2, replicas=4, attn_dp_size=4, expert_parallel_size=8)
    has(values, max_num_batched_tokens=2048, max_num_seqs=64, enable_prefix_caching=False, gpu_memory_utilization=0.8)
    assert values["policy_param"] == {"scheduler.mixed_chunk": True}


def test_trtllm_reads_its_file(read, tmp_path):
    (tmp_path / "extra.yml").write_text(
        "kv_cache_config: {free_gpu_memory_fraction: 0.7, dtype: fp8}\nenable_chunked_prefill: true\n"
        "scheduler_config: {capacity_scheduler_policy: MAX_UTILIZATION}\nmoe_config: {backend: TRTLLM}"
    )
    values = read(f"trtllm-serve {MODEL} --tp_size 2 --max_batch_size 32 --extra_llm_api_options /etc/extra.yml")
    has(values, engine="trtllm", tensor_parallel_size=2, max_num_seqs=32, gpu_memory_utilization=0.7)
    has(values, kv_cache_dtype="fp8", scheduler="max-utilization", enable_chunked_prefill=True)
    assert values["extra_args"] == ["--config.moe_config.backend", '"TRTLLM"']


def test_trtllm_scheduling_is_modelled_or_named(read):
    usual = "context_chunking_policy: FIRST_COME_FIRST_SERVED, waiting_queue_policy: fcfs, dynamic_batch_config: null"
    has(read(f"scheduler_config: {{{usual}}}", model=MODEL, gpu="h100"), extra_args=None, deployment_warnings=[])
    others = {
        "capacity_scheduler_policy": "STATIC_BATCH",
        "context_chunking_policy": "EQUAL_PROGRESS",
        "waiting_queue_policy": "priority",
        "context_scheduling_policy": "shortest_uncached_first",
        "context_starvation_iterations": 8,
        "enable_prefix_aware_scheduling": False,
        "use_python_scheduler": True,
        "max_gen_init_admissions_per_pass": 2,
    }
    text = json.dumps({"scheduler_config": others})
    (warning,) = read(text, model=MODEL, gpu="h100")["deployment_warnings"]
    assert "can affect speed" in warning
    assert all(f"scheduler_config.{key}" in warning for key in others)
    assert '"STATIC_BATCH"' not in read(text, model=MODEL, scheduler="max-utilization")["extra_args"]


def test_workers_that_only_the_router_names_are_warned_of(read):
    values = read(f"vllm serve {MODEL} &\nvllm-router --worker-urls http://a:8000 http://b:8000 http://c:8000")
    assert any("names 3 workers, and the file starts 1" in warning for warning in values["deployment_warnings"])


def test_a_deployments_attention_back_end_is_vllms_and_not_the_real_engines(read):
    values = read(f"vllm serve {MODEL} --attention-backend FLASHINFER", gpu="h100")
    assert values["extra_args"] == ["--attention-backend", "FLASHINFER"]
    assert "attention_backend" not in values
    assert "--attention-backend" in values["deployment_warnings"][0]
