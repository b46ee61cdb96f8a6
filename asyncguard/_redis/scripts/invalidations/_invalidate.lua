-- Call these after deleting something, which lets a script write to a full server.

local function settle(fence, settle_ms, token)
  if settle_ms ~= '0' then redis.pcall('SET', fence, 's' .. token:sub(2), 'PX', settle_ms) end
end

-- Changes the token of the family of all, which is also the sum that heartbeat.py checks. A token has 16
-- characters, so anything but a number of that many digits starts afresh.
local function add_to_sum(sum, number)
  local total = redis.pcall('INCRBY', sum, number)
  if type(total) ~= 'number' or total < 1e15 or total > 9e15 then
    redis.call('UNLINK', sum)
    redis.pcall('SET', sum, string.format('%.0f', 5e15 + number), 'PX', '86400000')
  end
end
