-- Says that a process keeps the key warm. Returns 0 if it is this one's turn to reload the key,
-- else the milliseconds until the next turn.
-- KEYS: warm, turn
-- ARGV: warm_ms, every_ms
redis.call('SET', warm, '1', 'PX', warm_ms)
if redis.call('SET', turn, '1', 'NX', 'PX', every_ms) then return 0 end
return math.max(1, redis.call('PTTL', turn))
