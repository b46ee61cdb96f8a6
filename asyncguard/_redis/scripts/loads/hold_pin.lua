-- As hold_tag, for the tag of a key.
-- KEYS: fence
-- ARGV: life_ms
-- GETS: token
-- USES: loads/_fence
local guard, pin = pinned(fence, token, life_ms)
return {pin, is_settling(guard) and redis.call('PTTL', fence) or -1}
