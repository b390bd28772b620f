"""How well requests are placed. Run each from the top of the clone:

python -m benchmarks.routing.over_http TRACE WORKLOAD capq sglang   real routers in front of engine models
python -m benchmarks.routing.simulated CHAT_TRACE AGENTS_TRACE      many fleets and workloads, in virtual time
python -m benchmarks.routing.fit CHAT_TRACE AGENTS_TRACE            the fitted constants, on other cases
python -m benchmarks.routing.flood AGENTS_TRACE                     work done as agents outgrow the caches
python -m benchmarks.routing.most_load CHAT_TRACE AGENTS_TRACE      the load served with 90% on target
python -m benchmarks.routing.overflow CHAT_TRACE AGENTS_TRACE       what is paid to a provider under overload
python -m benchmarks.routing.devices                                the GPUs that 24 models need
python -m benchmarks.routing.spare CHAT_TRACE AGENTS_TRACE          what a batch costs others, and gets done
python -m benchmarks.routing.batch_order                            what ordering a batch for the cache gains
python -m benchmarks.routing.real_vllm capq sglang                  real routers in front of vLLM
python -m benchmarks.routing.bursts                                 vLLM's output after a burst
python -m benchmarks.routing.slot_use                               how busy plain services are kept
python -m benchmarks.routing.llama_cpp capq sglang                  real routers in front of llama.cpp

The chat workloads are made for the conversation trace of kvcache-ai/Mooncake, and the agent workloads
for the sessions of callanjfox/kv-cache-tester, in the formats of docs/simulate.md. The engines' costs
are fitted to published timings of an 8B model on one H100. They are a model, not a GPU.
"""
