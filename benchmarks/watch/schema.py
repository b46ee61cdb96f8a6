"""A ticket tracker whose tenants share its tables. Each foreign key has an index, and nothing else has."""

from sqlalchemy import Column, ForeignKey, Table
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

TENANTS, USERS, PROJECTS, TICKETS = 10, 200, 30, 3000
STATUSES, PRIORITIES, LABELS, MILESTONES = 40, 30, 100, 90


def _link(table):
    return mapped_column(ForeignKey(f"{table}.id"), index=True)


class Base(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)


class Tenant(Base):
    __tablename__ = "tenants"
    name: Mapped[str]


class OfTenant:
    tenant_id: Mapped[int] = _link("tenants")
    name: Mapped[str]


class User(OfTenant, Base):
    __tablename__ = "users"
    last_seen: Mapped[int] = mapped_column(server_default="0")


class Status(OfTenant, Base):
    __tablename__ = "statuses"
    is_open: Mapped[bool]


class Priority(OfTenant, Base):
    __tablename__ = "priorities"
    weight: Mapped[int]


class Label(OfTenant, Base):
    __tablename__ = "labels"


class Project(OfTenant, Base):
    __tablename__ = "projects"
    owner_id: Mapped[int] = _link("users")
    tenant: Mapped[Tenant] = relationship()
    owner: Mapped[User] = relationship()


class Milestone(Base):
    __tablename__ = "milestones"
    project_id: Mapped[int] = _link("projects")
    name: Mapped[str]


def _many_to_many(name, other):
    columns = [
        Column(f"{table[:-1]}_id", ForeignKey(f"{table}.id"), primary_key=True, index=table == other)
        for table in ("tickets", other)
    ]
    return Table(name, Base.metadata, *columns)


class OfTicket:
    ticket_id: Mapped[int] = _link("tickets")
    user_id: Mapped[int] = _link("users")
    text: Mapped[str]


class Comment(OfTicket, Base):
    __tablename__ = "comments"
    user: Mapped[User] = relationship()


class Attachment(OfTicket, Base):
    __tablename__ = "attachments"
    user: Mapped[User] = relationship()


class Task(OfTicket, Base):
    __tablename__ = "tasks"
    is_done: Mapped[bool] = mapped_column(server_default="false")
    user: Mapped[User] = relationship()


class Event(OfTicket, Base):
    __tablename__ = "events"
    user: Mapped[User] = relationship()
    ticket: Mapped["Ticket"] = relationship(back_populates="events")


class Ticket(Base):
    __tablename__ = "tickets"
    project_id: Mapped[int] = _link("projects")
    status_id: Mapped[int] = _link("statuses")
    priority_id: Mapped[int] = _link("priorities")
    milestone_id: Mapped[int | None] = _link("milestones")
    reporter_id: Mapped[int] = _link("users")
    assignee_id: Mapped[int | None] = _link("users")
    title: Mapped[str]
    body: Mapped[str]
    updated_at: Mapped[int]
    project: Mapped[Project] = relationship()
    status: Mapped[Status] = relationship()
    priority: Mapped[Priority] = relationship()
    milestone: Mapped[Milestone | None] = relationship()
    reporter: Mapped[User] = relationship(foreign_keys="Ticket.reporter_id")
    assignee: Mapped[User | None] = relationship(foreign_keys="Ticket.assignee_id")
    labels: Mapped[list[Label]] = relationship(secondary=_many_to_many("ticket_labels", "labels"))
    watchers: Mapped[list[User]] = relationship(secondary=_many_to_many("ticket_watchers", "users"))
    comments: Mapped[list[Comment]] = relationship()
    attachments: Mapped[list[Attachment]] = relationship()
    tasks: Mapped[list[Task]] = relationship()
    events: Mapped[list[Event]] = relationship(back_populates="ticket")


def _one_of(count, salt):
    """A row of the same tenant as row `n`. In each table, ids that end alike have the same tenant."""
    return f"1 + (n - 1) % {TENANTS} + {TENANTS} * (abs(hashint4(n * 31 + {salt})) % {count // TENANTS})"


def _rows(table, count, **columns):
    values = ", ".join(columns.values())
    return f"INSERT INTO {table} ({', '.join(columns)}) SELECT {values} FROM generate_series(1, {count}) n"


def _of_tickets(table, each, **columns):
    return _rows(table, TICKETS * each, ticket_id=f"1 + (n - 1) % {TICKETS}", **columns)


_NAMED = {"tenant_id": f"1 + (n - 1) % {TENANTS}", "name": "'name ' || n"}
_WRITTEN = {"user_id": _one_of(USERS, 1), "text": "repeat('words ', 20)"}
ROWS = ";".join(
    [
        _rows("tenants", TENANTS, name="'tenant ' || n"),
        _rows("users", USERS, **_NAMED),
        _rows("statuses", STATUSES, **_NAMED, is_open=f"n > {TENANTS}"),
        _rows("priorities", PRIORITIES, **_NAMED, weight="n"),
        _rows("labels", LABELS, **_NAMED),
        _rows("projects", PROJECTS, **_NAMED, owner_id=_one_of(USERS, 2)),
        _rows("milestones", MILESTONES, project_id=f"1 + (n - 1) % {PROJECTS}", name="'release ' || n"),
        _rows(
            "tickets",
            TICKETS,
            project_id=f"1 + (n - 1) % {PROJECTS}",
            status_id=_one_of(STATUSES, 3),
            priority_id=_one_of(PRIORITIES, 4),
            milestone_id=f"CASE WHEN n % 7 < 5 THEN 1 + (n - 1) % {MILESTONES} END",
            reporter_id=_one_of(USERS, 5),
            assignee_id=f"CASE WHEN n % 7 > 0 THEN {_one_of(USERS, 6)} END",
            title="'ticket ' || n",
            body="repeat('words ', 60)",
            updated_at="-n",
        ),
        _of_tickets("ticket_labels", 2, label_id=_one_of(LABELS, 7)) + " ON CONFLICT DO NOTHING",
        _of_tickets("ticket_watchers", 2, user_id=_one_of(USERS, 8)) + " ON CONFLICT DO NOTHING",
        _of_tickets("comments", 4, **_WRITTEN),
        _of_tickets("attachments", 1, **_WRITTEN),
        _of_tickets("tasks", 2, **_WRITTEN),
        _of_tickets("events", 4, **_WRITTEN),
        "ANALYZE",
    ]
)
