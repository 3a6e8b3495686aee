-- wrk's own report is rounded. With no `request` or `response` function, a script does not slow it.
function done(summary, latency)
    local errors = summary.errors
    print("requests: " .. summary.requests)
    print("failures: " .. errors.connect + errors.read + errors.write + errors.status + errors.timeout)
    print("p99: " .. latency:percentile(99))
end
