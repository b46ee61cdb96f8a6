-- Creates the group if it is missing, keeps our own messages from going idle, forgets consumers that
-- are long gone, and claims and returns the messages that others have left idle.
-- KEYS: stream
-- ARGV: group, consumer, start_id, idle_ms, own_ids
redis.pcall('XGROUP', 'CREATE', stream, group, redis.call('XLEN', stream) == 0 and '0' or start_id, 'MKSTREAM')
for id in own_ids:gmatch('%S+') do redis.call('XCLAIM', stream, group, consumer, 0, id, 'JUSTID') end
for _, pairs in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
  local info = {}
  for i = 1, #pairs, 2 do info[pairs[i]] = pairs[i + 1] end
  if info.pending == 0 and info.idle > 600000 and info.name ~= consumer then
    redis.call('XGROUP', 'DELCONSUMER', stream, group, info.name)
  end
end
local claimed = {}
for _, pending in ipairs(redis.call('XPENDING', stream, group, 'IDLE', idle_ms, '-', '+', 100)) do
  local message = redis.call('XCLAIM', stream, group, consumer, idle_ms, pending[1])[1]
  -- Before Redis 7, a message that was trimmed away stays pending for ever.
  if message then claimed[#claimed + 1] = message else redis.call('XACK', stream, group, pending[1]) end
end
return claimed
