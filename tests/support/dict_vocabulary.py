"""What a `Vocabulary` promises, written with dicts, one id at a time."""

from collections import Counter


class Seats:
    """Ids in numbered seats. A new id takes the idlest, and the lowest of those that tie."""

    def __init__(self, capacity):
        self.seat_of, self.owner, self.last_seen = {}, {}, [0] * capacity

    def touch(self, ids, now):
        for each in ids:
            if each in self.seat_of:
                self.last_seen[self.seat_of[each]] = now

    def admit(self, ids, now):
        seats = sorted(range(len(self.last_seen)), key=self.last_seen.__getitem__)[: len(ids)]
        for each, seat in zip(ids, seats):
            assert self.last_seen[seat] < now
            self.free(seat)
            self.seat_of[each], self.owner[seat], self.last_seen[seat] = seat, each, now
        return seats

    def free(self, seat):
        if seat in self.owner:
            del self.seat_of[self.owner.pop(seat)]
        self.last_seen[seat] = 0

    def grow_to(self, capacity):
        self.last_seen += [0] * (capacity - len(self.last_seen))


class DictVocabulary:
    def __init__(self, capacity, min_count=1):
        self.rows, self.waiting = Seats(capacity), Seats(max(capacity, 1024))
        self.min_count, self.counts, self.now = min_count, {}, 0

    def __len__(self):
        return len(self.rows.seat_of)

    def lookup(self, ids):
        return [self.rows.seat_of.get(each, -1) for each in ids]

    def assign(self, ids):
        self.now += 1
        self.rows.touch(ids, self.now)
        seen = Counter(each for each in ids if each not in self.rows.seat_of)
        for each in seen.keys() & self.waiting.seat_of.keys():
            seen[each] += self.counts[each]
        ready = [each for each in seen if seen[each] >= self.min_count]
        unready = [each for each in seen if seen[each] < self.min_count]
        self.counts |= seen
        self.counts |= dict.fromkeys(ready, 0)
        self.waiting.touch(seen, self.now)
        self.waiting.admit([each for each in unready if each not in self.waiting.seat_of], self.now)
        fresh = self.rows.admit(ready, self.now)
        return self.lookup(ids), fresh + [-1] * (len(ids) - len(fresh))

    def evict(self, idle_for):
        rows = self.rows
        idle = sorted(row for row in rows.owner if self.now - rows.last_seen[row] >= idle_for)
        for row in idle:
            rows.free(row)
        return idle

    def grow_to(self, capacity):
        self.rows.grow_to(capacity)
        self.waiting.grow_to(capacity)
