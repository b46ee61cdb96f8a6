-- Reads or creates a tag's token, and makes it last at least life_ms.
-- Returns it with the time until it settles, or -1.
-- KEYS: tag
-- ARGV: life_ms
-- GETS: token
local generous_ms = string.format('%.0f', life_ms * 1.25) -- so that most calls need no write
local current = redis.call('MGET', tag)[1]
if not current or #current ~= 16 then
  redis.call('SET', tag, token, 'PX', generous_ms)
  return {token, -1}
end
local left = redis.call('PTTL', tag)
if current:sub(1, 2) == 's!' then
  local time = redis.call('TIME')
  local settles_in = struct.unpack('>I6', current, 3) - (time[1] * 1000 + math.floor(time[2] / 1000))
  if settles_in > 0 then return {current, settles_in} end
end
if left < tonumber(life_ms) then redis.call('PEXPIRE', tag, generous_ms) end
return {current, -1}
