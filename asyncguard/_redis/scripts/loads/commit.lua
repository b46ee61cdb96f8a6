-- Stores the entry if the fence stands, and releases the lock if it is ours.
-- `former` is the id of the entry that a refresh replaces.
-- Returns 1 if the fence stood, plus 2 if somebody waits.
-- KEYS: entry, lock, fence
-- ARGV: token, expected, stored, life_ms, former
-- USES: loads/_fence
local held = redis.call('MGET', lock, fence)
local is_plain = held[1] == token and held[2] == expected and #expected == 16 and not is_settling(expected)
if is_plain and stored ~= '' and life_ms ~= '' then -- no waiter, pin or refresh
  redis.call('DEL', lock, fence)
  redis.call('SET', entry, stored, 'PX', life_ms)
  return 1
end
local pin
held[2], pin = split(held[2])
local stands = held[2] == expected
local is_outdated, keeps_fence = false, is_settling(expected)
if held[1] == 'failed' or (held[1] and held[1]:sub(1, #token) == token) then redis.call('DEL', lock) end

local series, number = expected:match('^(%w+):(%d+)$')
if series then
  -- However it ends, a refresh outdates what is built on the key.
  if pin ~= '' then rewrite(fence, held[2] or '', '') end
  pin = ''
  local current, begun, last_stored = (held[2] or ''):match('^(%w+):(%d+):(%d+)$')
  if current ~= series then
    -- It has told its caller of a newer value, so the former one must go all the same. An earlier
    -- refresh of its series may have replaced that one.
    is_outdated = number ~= '1' or (former ~= '' and redis.pcall('GETRANGE', entry, '3', '18') == former)
  elseif tonumber(number) > tonumber(last_stored) then
    stands, keeps_fence = true, keeps_fence or begun ~= '1'
    if keeps_fence then redis.call('SET', fence, series .. ':' .. begun .. ':' .. number, 'KEEPTTL') end
  end
end
-- Without the guard, a slower load that shared it cannot overwrite this one.
if stands and not keeps_fence then rewrite(fence, '', pin) end
if stands and stored ~= '' then
  if life_ms == '' then redis.call('SET', entry, stored) else redis.call('SET', entry, stored, 'PX', life_ms) end
elseif stands or is_outdated then
  redis.call('DEL', entry)
end
return (stands and 1 or 0) + (held[1] and held[1]:sub(-1) == '+' and 2 or 0)
