model: meta-llama/Llama-3.1-8B
tensor_parallel_size: 1
pipeline_parallel_size: 1
replicas: 1
max_num_batched_tokens: 64
max_num_seqs: 1
long_prefill_token_threshold: 0
input_len: 8
output_len: 2
step_time: 10ms
slo:
- p90_e2e<1s
request_rate: 5.0
