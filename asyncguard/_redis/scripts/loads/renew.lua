-- Keeps a running load's lock and fence alive. Returns 1 if the fence stands.
-- KEYS: lock, fence
-- ARGV: token, expected, lock_ms, fence_ms
-- USES: loads/_fence
local held = redis.call('MGET', lock, fence)
if lock_ms ~= '0' and held[1] and held[1]:sub(1, #token) == token then redis.call('PEXPIRE', lock, lock_ms) end
local series = expected:match('^(%w+:)%d+$') -- of refreshes
local guard = split(held[2])
if guard ~= expected and not (series and guard and guard:sub(1, #series) == series) then return 0 end
if not is_settling(expected) then last_at_least(fence, fence_ms) end
return 1
