-- Sends the bodies of a file in turn. Arguments: the file, the method, and a path, in which %d
-- stands for a counter. The file holds each body after a line with its length.
-- If the header Idempotency-Key is given, each request gets a random one.
local bodies, method, path, sent = {}, nil, nil, 0

function init(args)
  local file = assert(io.open(args[1], "rb"))
  for length in file:lines() do
    bodies[#bodies + 1] = file:read(tonumber(length))
  end
  method, path = args[2], args[3]
end

function request()
  sent = sent + 1
  if wrk.headers["Idempotency-Key"] then
    wrk.headers["Idempotency-Key"] = ("%08x%08x-%d"):format(math.random(2^31 - 1), math.random(2^31 - 1), sent)
  end
  return wrk.format(method, path:format(sent), nil, bodies[sent % #bodies + 1])
end

function done(summary, latency)
  local errors = summary.errors
  print(('{"answers": %d, "refused": %d, "broken": %d, "seconds": %f, "median": %f}'):format(
    summary.requests, errors.status, errors.connect + errors.read + errors.write + errors.timeout,
    summary.duration / 1e6, latency:percentile(50) / 1e6))
end
