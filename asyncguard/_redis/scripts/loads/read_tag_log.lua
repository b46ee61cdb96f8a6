-- Returns -1 if the tag may have been invalidated since the position; else when it last was, or 0.
-- KEYS: log
-- ARGV: position, tag
local identity, since = position:match('(%S+) (%S+)')
if not identity or tonumber(redis.call('ZSCORE', log, '')) ~= tonumber(identity) then return -1 end
local last = tonumber(redis.call('ZSCORE', log, tag) or 0)
if last > 0 then return last > tonumber(since) and -1 or math.floor(last) end -- an integer in any Lua
if redis.call('ZCARD', log) <= 10000 then return 0 end
return tonumber(redis.call('ZRANGE', log, 1, 1, 'WITHSCORES')[2]) > tonumber(since) and -1 or 0
