"""capq as an HTTP proxy: framing, headers, streams, timers and limits."""
