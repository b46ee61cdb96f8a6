-- Gives the key's pin, making one if need be, provided that the key holds this entry, or nothing
-- if the id is empty. Otherwise 0.
-- KEYS: entry, fence
-- ARGV: entry_id, life_ms
-- GETS: token
-- USES: loads/_fence
if redis.pcall('GETRANGE', entry, '3', '18') ~= entry_id then return 0 end
local _, pin = pinned(fence, token, life_ms)
return pin
