-- Says that `keeper` keeps the key warm. Returns 0 if it is this one's turn to reload the key, as it is
-- once the last turn has run out or is `patience_ms` old, else the milliseconds until then.
-- ZADD comes first so that a full server refuses it: a key that cannot be reloaded must not stay warm.
-- KEYS: warm, turn
-- ARGV: keeper, alive_ms, period_ms, patience_ms
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('ZADD', warm, string.format('%.0f', now + alive_ms), keeper)
redis.call('ZREMRANGEBYSCORE', warm, '-inf', string.format('%.0f', now))
if redis.call('PTTL', warm) < tonumber(alive_ms) then redis.call('PEXPIRE', warm, alive_ms) end

local left = redis.call('PTTL', turn)
local age = (tonumber(redis.call('MGET', turn)[1]) or 0) - left
local wait = math.min(left, patience_ms - age)
if wait > 0 then return wait end
redis.call('SET', turn, period_ms, 'PX', period_ms)
return 0
