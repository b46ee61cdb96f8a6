-- Leaves a token that says when it settles. It lasts twice as long, as some of its entries do.
-- Deleting comes first, which lets a script write to a full server.
-- KEYS: tag
-- ARGV: settle_ms
-- GETS: token
redis.call('DEL', tag)
if settle_ms == '0' then return 1 end
local time = redis.call('TIME')
local settles_at = struct.pack('>I6', time[1] * 1000 + math.floor(time[2] / 1000) + settle_ms)
redis.pcall('SET', tag, 's!' .. settles_at .. token:sub(9), 'PX', string.format('%.0f', 2 * settle_ms + 50))
return 1
