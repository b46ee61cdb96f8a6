-- A fence holds a guard, a pin, or both, as "guard|pin".
--   The guard is what loads compare. One that begins with "s" was left by an invalidation, and the life of
--   that fence is never extended. Refreshes that overlap are numbered: their guard is
--   "series:begun:stored", and each holds "series:number".
--   The pin is the token of the key's tag, which entries that are built on the key carry. It is in the
--   fence so that whatever invalidates the key removes it.
local function split(value)
  local at = value and value:find('|', 1, true)
  if not at then return value, '' end
  return at > 1 and value:sub(1, at - 1), value:sub(at)
end

local function is_settling(guard)
  return guard and guard:sub(1, 1) == 's'
end

local function rewrite(fence, guard, pin)
  if guard .. pin == '' then redis.call('DEL', fence) else redis.call('SET', fence, guard .. pin, 'KEEPTTL') end
end

local function last_at_least(fence, life_ms)
  if redis.call('PTTL', fence) < tonumber(life_ms) then redis.call('PEXPIRE', fence, life_ms) end
end

-- Gives the guard and the token of the pin, making one if need be.
local function pinned(fence, token, life_ms)
  local guard, pin = split(redis.call('MGET', fence)[1])
  if #pin ~= 17 then
    pin = '|' .. token
    rewrite(fence, guard or '', pin)
  end
  if not is_settling(guard) then last_at_least(fence, life_ms) end
  return guard, pin:sub(2)
end
