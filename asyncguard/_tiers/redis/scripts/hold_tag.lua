-- Reads or creates a tag's token, and makes it last at least life_ms.
-- Returns it with the time until it settles, or -1.
-- KEYS: tag
-- ARGV: life_ms
-- GETS: token
local current = redis.call('MGET', tag)[1]
if not current or #current ~= 16 then
  redis.call('SET', tag, token, 'PX', life_ms)
  return {token, -1}
end
local left = redis.call('PTTL', tag)
if current:sub(1, 1) == 's' then return {current, left} end
if left < tonumber(life_ms) then redis.call('PEXPIRE', tag, string.format('%.0f', life_ms * 1.25)) end
return {current, -1}
