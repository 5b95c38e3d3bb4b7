"""Everything that knows vLLM: launch flags, the KV connector, device copies and the CPU platform."""
