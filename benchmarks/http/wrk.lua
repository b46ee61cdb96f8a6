-- Asks for each of the paths that follow the URL in turn.
local requests, turn = {}, 0

function init(paths)
  for index, path in ipairs(paths) do
    requests[index] = wrk.format(nil, path)
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function done(summary)
  local e = summary.errors
  local errors = e.connect + e.read + e.write + e.status + e.timeout
  io.write(string.format("%.0f %.0f %.0f %.0f\n", summary.requests, summary.duration, summary.bytes, errors))
end
