-- The journal is a list. An item is a time, then the digests of an addition or the start of a build.
-- It keeps a minute even with no builder, because a scan misses a row that is not committed yet.
local JOURNAL_MS, JOURNAL_TTL = 60000, '120000'
local COUNTED_BIT, ONES_BIT, BUILT_BYTE = '192', '256', '40'

local function set_members(bitmap, header, digests, from)
  local bits, counted, ones = header.bits, 0, 0
  for at = from, #digests - 15, 16 do
    local position, step, growth = unpack_struct(DIGEST, digests, at)
    local ones_before = ones
    for _ = 1, header.hashes do
      ones = ones + 1 - call('SETBIT', bitmap, format('%d', position % bits + HEADER_BITS), '1')
      position, step = position + step, step + growth
    end
    if ones > ones_before then counted = counted + 1 end
  end
  if ones > 0 then call('BITFIELD', bitmap, 'INCRBY', 'i64', COUNTED_BIT, counted, 'INCRBY', 'i64', ONES_BIT, ones) end
end

local function now_ms()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function append(journal, now, item)
  call('RPUSH', journal, struct.pack('>I8', now) .. item)
  call('PEXPIRE', journal, JOURNAL_TTL)
end

local function oldest_ms(journal)
  return (unpack_struct('>I8', call('LINDEX', journal, '0')))
end

-- Never during a build, which finds its place by index.
local function trim(journal, now, most_items)
  for _ = 1, most_items do
    if oldest_ms(journal) > now - JOURNAL_MS then return end
    call('LPOP', journal)
  end
end
