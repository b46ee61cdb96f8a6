-- Gives up the lock with nothing stored. Returns 2 if somebody waits.
-- KEYS: lock, fence
-- ARGV: token, rest_ms, failed_ms
-- USES: loads/_fence
local held = redis.call('MGET', lock, fence)
if not held[1] or held[1]:sub(1, #token) ~= token then return 0 end
redis.call('DEL', lock)
local guard, pin = split(held[2])
-- Refreshes that overlap share their guard, and the earlier ones may still run.
local is_shared = guard and tonumber(guard:match('^%w+:(%d+):%d+$') or 0) > 1
if guard and not is_settling(guard) and not is_shared then rewrite(fence, '', pin) end
if rest_ms ~= '0' then redis.call('SET', lock, 'rest', 'PX', rest_ms) end
if held[1]:sub(-1) ~= '+' then return 0 end
if failed_ms ~= '0' then redis.call('SET', lock, 'failed', 'PX', failed_ms) end
return 2
