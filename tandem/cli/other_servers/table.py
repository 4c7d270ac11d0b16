"""What each serving flag of vLLM 0.36 and LMDeploy 0.18, and of their older releases, means here.

`--a` is a switch, `--a=` takes one value, and `--a...` takes several. When Tandem gains a flag of
the same name, remove the name from ALWAYS, UNNEEDED or REFUSED.
"""

from tandem.cli.other_servers import conversions as convert

# Other spellings of a flag that Tandem has, or that is further down in this table.
ALIASES = {
    "--allow-headers": "--allowed-headers",
    "--allow-methods": "--allowed-methods",
    "--allow-origins": "--allowed-origins",
    "--api-keys": "--api-key",
    "--device-ids": "--device",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--dp": "--data-parallel-size",
    "--eager-mode": "--enforce-eager",
    "--max-batch-size": "--max-num-seqs",
    "--max-num-queued-tokens": "--max-queued-tokens",
    "--max-prefill-token-num": "--max-num-batched-tokens",
    "--model-name": "--served-model-name",
    "--server-name": "--host",
    "--server-port": "--port",
    "--session-len": "--max-model-len",
    "-O": "--optimization-level",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}

CONVERTED: dict[str, convert.Conversion] = {
    # Tandem has these flags too, with fewer forms of value.
    "--allowed-media-domains...": convert.with_commas("--allowed-media-domains"),
    "--allowed-origins...": convert.with_commas("--allowed-origins"),
    "--api-key...": convert.with_commas("--api-key"),
    "--dtype=": convert.dtype,
    "--kv-cache-dtype=": convert.kv_cache_dtype,
    "--log-level=": convert.log_level,
    "--max-model-len=": convert.max_model_len,
    "--quantization=": convert.quantization,
    "--served-model-name...": convert.served_model_name,
    # Tandem has these under other names, or in variables.
    "--adapters...": convert.lora_modules,
    "--cache-max-entry-count=": convert.cache_max_entry_count,
    "--data-parallel-size=": convert.data_parallel_size,
    "--download-dir=": convert.to_variable("HF_HUB_CACHE"),
    "--enforce-eager": convert.enforce_eager,
    "--hf-token=": convert.to_variable("HF_TOKEN"),
    "--kv-cache-memory-bytes=": convert.kv_cache_memory_bytes,
    "--language-model-only": convert.language_model_only,
    "--limit-mm-per-prompt=": convert.limit_mm_per_prompt,
    "--lora-modules...": convert.lora_modules,
    "--max-num-queued-reqs=": convert.max_num_queued_reqs,
    "--model-format=": convert.model_format,
    "--otlp-traces-endpoint=": convert.otlp_traces_endpoint,
    "--quant-policy=": convert.quant_policy,
    "--shutdown-timeout=": convert.shutdown_timeout,
    "--ssl": convert.ssl,
}

# These are accepted. Their --no- forms are refused.
ALWAYS = """
    --enable-abort-handling --enable-auto-tool-choice --enable-chunked-prefill --enable-metrics
    --enable-prefix-caching --enable-prompt-tokens-details --enable-reasoning
    --enable-request-id-headers --enable-ssl-refresh --interleave-mm-strings
    --trust-request-mm-kwargs
"""

# These are accepted with any value, because they change neither an answer nor who may ask for one.
UNNEEDED = {
    "Tandem never runs a checkpoint's code, and does not need it": """
        --code-revision= --trust-remote-code
    """,
    "Tandem takes all files from --revision": "--tokenizer-revision=",
    "Tandem merges all of an adapter as the weights load, and needs no settings for that": """
        --enable-lora --enable-lora-bias --enable-lora-embedding-modules
        --enable-mixed-moe-lora-format --enable-moe-shared-loras --enable-tower-connector-lora
        --fully-sharded-loras --lora-dtype= --lora-extra-vocab-size= --lora-split-k-reduction=
        --max-cpu-loras= --max-expert-lora-rank= --max-lora-cls-labels= --max-lora-rank=
        --max-loras= --specialize-active-lora
    """,
    "Tandem knows how each model family writes its reasoning and its tool calls": """
        --reasoning-parser= --tool-call-parser=
    """,
    "Tandem has one engine, which picks its own kernels": """
        --all2all-backend= --all2all-timeout-seconds= --attention-backend= --attention-config=
        --backend= --communicator= --disable-cascade-attn --disable-custom-all-reduce
        --distributed-executor-backend= --enable-flash-late-interaction
        --enable-flashinfer-autotune --gdn-prefill-backend= --guided-decoding-backend=
        --ir-op-priority= --kda-decode-backend= --kda-prefill-backend= --kernel-config=
        --linear-backend= --mamba-backend= --mamba-prefill-backend= --mamba-ssu-algorithm=
        --mm-encoder-attn-backend= --moe-a2a-backend= --moe-backend= --monokernel
        --performance-mode= --sparse-indexer-topk-backend= --use-fp64-gumbel --worker-use-ray
    """,
    "Tandem picks its own CUDA graphs, and --enforce-eager turns them off": """
        --compilation-config= --cuda-graph-sizes... --cudagraph-capture-batch-sizes...
        --cudagraph-capture-sizes... --max-cudagraph-capture-size= --max-seq-len-to-capture=
        --optimization-level= --piecewise-cudagraph-max-tokens=
    """,
    "Tandem's scheduler is tuned only by --max-num-batched-tokens and --max-num-seqs": """
        --async= --async-scheduling --async-scheduling-depth= --cache-aware-admission-threshold=
        --cache-aware-admission-window= --disable-async-output-proc --disable-chunked-mm-input
        --enable-prefill-hold --long-prefill-token-threshold=
        --long-prefill-token-threshold-adaptive --max-long-partial-prefills=
        --max-num-partial-prefills= --max-num-scheduled-tokens= --max-prefill-iters=
        --multi-step-stream-outputs --num-scheduler-steps= --num-tokens-per-iter=
        --prefill-hold-max-wait= --prefill-hold-ttft-weight= --prefill-schedule-interval=
        --scheduler-delay-factor= --scheduler-reserve-full-isl --watermark=
    """,
    "Tandem's KV cache has blocks of 16 tokens, and a preempted request is computed again": """
        --block-size= --cache-block-seq-len= --disable-hybrid-kv-cache-manager
        --enable-extensible-kv-cache --enable-mamba-shared-prefix-checkpoint --kernel-block-size=
        --kv-sharing-fast-prefill --mamba-block-size= --preemption-mode=
        --prefix-cache-decode-state-interval= --prefix-cache-retention-interval=
        --prefix-cache-state-budget= --prefix-caching-hash-algo= --prefix-match-unit=
        --replayssm-buffer-len= --swa-bounded-replay --swap-space= --use-replayssm
        --use-v2-block-manager
    """,
    "Tandem's encoder is a separate process, with its own batches. --encoders and "
    "--embedding-cache-gb size it": """
        --disable-mm-preprocessor-cache --encoder-cache-size= --mm-device-do-normalize
        --mm-encoder-tp-mode= --mm-hasher-algorithm= --mm-ipc-gpu-memory-gb=
        --mm-processor-cache-gb= --mm-processor-cache-type= --mm-processor-device=
        --mm-shm-cache-buffer-name= --mm-shm-cache-max-object-size-mb= --mm-tensor-ipc=
        --skip-mm-profiling --vision-max-batch-size=
    """,
    "Tandem's replicas are independent, and it splits experts only by --tensor-parallel-size": """
        --cp-kv-cache-interleave-size= --cpu-distributed-timeout-seconds=
        --data-parallel-coordinator-startup-timeout-seconds= --data-parallel-rpc-port=
        --data-parallel-supervisor-port= --dbo-decode-token-threshold=
        --dbo-prefill-token-threshold= --dbo-schedule= --dcp-comm-backend=
        --dcp-kv-cache-interleave-size= --dcp-q-replicate --disable-nccl-for-dp-synchronization
        --distributed-timeout-seconds= --dp-supervisor-probe-failure-threshold=
        --dp-supervisor-probe-interval-s= --dp-supervisor-probe-timeout-s= --dp-sync-interval=
        --enable-batch-sharded-sampling --enable-dbo --enable-ep-weight-filter --enable-eplb
        --enable-expert-parallel --enable-hc-sp --enable-microbatch --enable-shm-tensor-arena
        --eplb-config= --expert-placement-strategy= --master-port= --pp-microbatch-min-tokens=
        --ubatch-size=
    """,
    "Tandem restarts a tier that dies or stalls, and continues its answers": """
        --enable-fault-tolerance --fault-tolerance-config= --watchdog-config=
    """,
    "Tandem loads weights in one way": """
        --allow-deprecated-quantization --ignore-patterns... --max-parallel-loading-workers=
        --pt-load-map-location= --release-weight-page-cache --safetensors-load-strategy=
        --safetensors-prefetch-block-size= --safetensors-prefetch-num-threads=
        --shuffle-safetensors-files --use-tqdm-on-load
    """,
    "Tandem logs one line for each request, without its text. --log-level sets the rest": """
        --aggregate-engine-logging --disable-access-log-for-endpoints= --disable-log-requests
        --disable-log-stats --disable-uvicorn-access-log --enable-log-deltas --enable-log-requests
        --enable-logging-iteration-details --fail-on-environ-validation --jit-monitor-mode=
        --jit-monitor-verbose --log-error-stack --max-log-len= --uvicorn-log-level=
    """,
    "Tandem has its own metrics and traces, and each answer has `timings`": """
        --collect-detailed-traces... --cudagraph-metrics --custom-histogram-buckets=
        --enable-mfu-metrics --enable-per-request-metrics --kv-cache-metrics
        --kv-cache-metrics-sample= --per-request-spec-decode-metrics=
        --show-hidden-metrics-for-version=
    """,
    "Tandem's gateway is a separate process, and --api-server-count runs more": """
        --disable-frontend-multiprocessing --renderer-num-workers= --tokenizer-pool-size=
    """,
    "It tunes only a feature that Tandem does not have": """
        --anthropic-disabled-thinking-effort= --cohere-format= --cohere-is-reasoning-model
        --dllm-confidence-threshold= --dllm-unmasking-strategy= --elastic-ep-max-dp-size=
        --endpoint-plugin-stop-timeout= --kv-cache-dtype-skip-layers... --kv-offloading-backend=
        --mamba-cache-philox-rounds= --max-async-kv-loads-per-step= --max-num-inflight-kv-loads=
        --migration-backend= --offload-backend= --offload-num-in-group= --offload-prefetch-step=
        --sleep-mode-backend= --sleep-mode-offload-cudagraph --sleep-preserve-parameter-names...
        --video-pruning-method=
    """,
}

# The values after = ask for what Tandem does, and are accepted. So is a switch's opposite form.
REFUSED = {
    "Tandem has one chat template, which --chat-template sets, and finds its format itself": """
        --chat-template-content-format=auto|openai --response-role=assistant
        --trust-request-chat-template
    """,
    "Tandem merges one whole adapter for all requests. Give it with --adapter": """
        --default-mm-loras= --lora-target-modules...
    """,
    "Tandem takes the config and the tokenizer from the model's folder. Serve a copy of the folder "
    "with your changes": """
        --config-format=auto|hf --disable-sliding-window --hf-config-path=MODEL --hf-overrides={}
        --rope-scaling= --rope-scaling-factor=0|0.0 --rope-theta= --tokenizer=MODEL
        --tokenizer-mode=auto|hf|slow --use-logn-attn
    """,
    "Tandem takes its sampling defaults from the model's generation_config.json. Give other values "
    "in each request, or serve a copy of the folder with that file changed": """
        --generation-config=auto|MODEL --override-generation-config={}
    """,
    "Tandem has no seed for the whole server. Give `seed` in each request": "--seed=0",
    "Give `chat_template_kwargs` or `reasoning_effort` in each request": """
        --default-chat-template-kwargs={} --reasoning-config= --reasoning-effort-map=
    """,
    "Give `logit_bias` in each request": "--masked-token-ids...",
    "Give `stream_options.include_usage` in each request": "--enable-force-include-usage",
    "Give `return_token_ids` in each request": "--return-tokens-as-token-ids",
    "Tandem's tool calls and grammars have no settings. Choose with `tools`, `tool_choice` and "
    "`response_format` in each request": """
        --exclude-tools-when-tool-choice-none --guided-decoding-disable-any-whitespace
        --structured-outputs-config={} --tool-strict-level=auto
    """,
    "Tandem gives up to 20 logprobs for a token, from before any sampling parameter applies": """
        --logprobs-mode=raw_logprobs --max-logprobs=20
    """,
    "Tandem's prefix cache is always on. A request with its own `cache_salt` shares nothing": """
        --no-enable-prefix-caching
    """,
    "Tandem always splits long prompts. For larger chunks, raise --max-num-batched-tokens": """
        --no-enable-chunked-prefill
    """,
    "Tandem serves API keys in turn, and has no priorities. Limit a key with --key-limits": """
        --scheduling-policy=fcfs
    """,
    "Limit the running requests with --max-num-seqs, and the waiting ones with "
    "--max-queued-requests": """
        --max-concurrent-requests= --max-num-active-seqs=
    """,
    "Size the KV cache with --kv-cache-gb": "--num-gpu-blocks=0 --num-gpu-blocks-override=",
    "Tandem keeps all weights and the KV cache on their device. To fit a model, use "
    "--tensor-parallel-size, --kv-cache-dtype int8 or a quantized checkpoint": """
        --calculate-kv-scales --cpu-offload-gb=0|0.0 --cpu-offload-params...
        --kv-offloading-size= --offload-group-size=0 --offload-params...
    """,
    "Tandem's precision is set only by --dtype, --kv-cache-dtype and --quantization": """
        --enable-mamba-cache-stochastic-rounding --mamba-cache-dtype=auto
        --mamba-ssm-cache-dtype=auto --mm-encoder-attn-dtype= --mm-encoder-fp8-scale-path=
        --mm-encoder-fp8-scale-save-every-wrap --mm-encoder-fp8-scale-save-margin=
        --mm-encoder-fp8-scale-save-path= --quantization-config=
    """,
    "Tandem loads safetensors or .bin files, from a folder or the Hugging Face hub": """
        --empty-init --load-format=auto|hf|pt|safetensors --model-loader-extra-config={}
        --model-share-config= --weight-transfer-config=
    """,
    "Tandem splits a model only with --tensor-parallel-size": """
        --cp=1 --decode-context-parallel-size=1 --enable-elastic-ep --ep=1
        --pipeline-parallel-size=1 --prefill-context-parallel-size=1
    """,
    "`tandem serve` runs on one machine. For several, start `tandem gateway`, `tandem encoder` and "
    "`tandem decoder` separately, as docs/operating.md shows": """
        --data-parallel-address= --data-parallel-backend=mp --data-parallel-external-lb
        --data-parallel-hybrid-lb --data-parallel-multi-port-external-lb --data-parallel-rank=
        --data-parallel-size-local= --data-parallel-start-rank= --dist-init-addr= --dp-rank=0
        --ec-events-config= --ec-manager-config= --ec-transfer-config= --enable-scale-out
        --headless --headless-client-handshake-address= --master-addr=127.0.0.1 --mm-encoder-only
        --nnodes=1 --node-rank=0 --proxy-url=
    """,
    "Tandem does not move a KV cache between replicas. Its gateway sends a request to the one that "
    "has the prefix, so add replicas with --decoders": """
        --kv-events-config= --kv-transfer-config= --role=hybrid
    """,
    "Tandem has no speculative decoding. Answers do not depend on it, so leave it out": """
        --num-speculative-tokens= --spec-method= --spec-model= --spec-tokens=
        --speculative-algorithm= --speculative-config= --speculative-dflash-block-size=
        --speculative-draft-model= --speculative-model= --speculative-num-draft-tokens=
    """,
    "Tandem does not prune video tokens. For fewer, use --max-media-tokens": """
        --video-pruning-rate=0|0.0
    """,
    "Tandem only generates text, token by token, from messages with images and videos": """
        --aux-output-config= --convert=auto|none --diffusion-config= --dllm-block-length=
        --dllm-denoising-steps= --enable-mm-embeds --enable-prompt-embeds
        --enable-prompt-token-ids --enable-return-routed-experts --enable-trace-replay
        --engram-config= --mm-tensor-refs-config= --override-pooler-config= --pooler-config=
        --return-sampling-mask --runner=auto|generate --skip-tokenizer-init --task=auto|generate
        --tokens-only --watermark-config=
    """,
    "Tandem loads no plug-ins. Put such code in a proxy or in the client": """
        --additional-config={} --io-processor-plugin= --logits-processor-pattern=
        --logits-processors... --middleware= --model-class-overrides= --model-impl=auto|vllm
        --reasoning-parser-plugin= --scheduler-cls= --tool-parser-plugin= --tool-server=
        --worker-cls=auto --worker-extension-cls=
    """,
    "Tandem has no routes that pause, profile or stop it. SIGTERM stops it gracefully": """
        --allow-terminate-by-client --checkpoint-prepare-on-startup --enable-cumem-allocator
        --enable-layerwise-nvtx-tracing --enable-nccl-comm-suspend --enable-sleep-mode
        --profiler-config= --ray-workers-use-nsight
    """,
    "Tandem's routes are fixed, and /docs lists them. To hide one, block it in a proxy": """
        --disable-fastapi-docs --disable-metrics --enable-offline-docs
        --enable-server-load-tracking --enable-tokenizer-info-endpoint
    """,
    "Tandem's CORS allows every method and header, and no cookies. Name the origins with "
    "--allowed-origins, and send the key in the Authorization header": """
        --allow-credentials --allowed-headers...*|["*"] --allowed-methods...*|["*"]
    """,
    "Tandem's TLS takes only --ssl-certfile and --ssl-keyfile. To check clients, use --api-key or "
    "a proxy": """
        --ssl-ca-certs= --ssl-cert-reqs=0 --ssl-ciphers=
    """,
    "Tandem listens only on TCP. Use --host and --port": "--uds=",
    "Tandem serves only its own gRPC API, which is always on --grpc-port": "--grpc",
    "Tandem's limits on headers and on /tokenize are fixed. --max-body-mb limits a body": """
        --h11-max-header-count= --h11-max-incomplete-event-size= --max-tokenize-tokens=
    """,
    "Tandem sends nothing before an answer's first token. Raise the proxy's read timeout": """
        --sse-keep-alive-interval=0
    """,
    "Tandem's system_fingerprint is always a hash of the model": """
        --fingerprint-mode=full|hash --fingerprint-value=
    """,
    "Tandem's log has one format, and never has an answer's text. "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true adds the text to traces": """
        --enable-log-outputs --log-config-file= --logging-config=
    """,
    "Tandem does not bind itself to cores. Start it under numactl": """
        --numa-bind --numa-bind-cpus... --numa-bind-nodes...
    """,
}
