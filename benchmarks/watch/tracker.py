"""What the tracker reads and writes. Each is written with no thought of a cache."""

from sqlalchemy import func, select
from sqlalchemy.orm import joinedload, selectinload

from .schema import (
    LABELS,
    STATUSES,
    TENANTS,
    USERS,
    Attachment,
    Comment,
    Event,
    Label,
    Milestone,
    Priority,
    Project,
    Status,
    Task,
    Ticket,
    User,
)

PAGE = 20
_PARENTS = (Ticket.status, Ticket.priority, Ticket.milestone, Ticket.assignee)
_CHILDREN = {
    Ticket.comments: Comment.user,
    Ticket.attachments: Attachment.user,
    Ticket.tasks: Task.user,
    Ticket.events: Event.user,
}


def _names(rows):
    return sorted(row.name for row in rows)


def _summary(ticket):
    parents = {each.key: getattr(getattr(ticket, each.key), "name", None) for each in _PARENTS}
    own = {"id": ticket.id, "title": ticket.title, "updated_at": ticket.updated_at}
    return own | parents | {"labels": _names(ticket.labels)}


def ticket(session, id, to_parent=joinedload):
    """An aggregate of 14 tables."""
    options = [
        *map(to_parent, (*_PARENTS, Ticket.reporter)),
        to_parent(Ticket.project).options(to_parent(Project.tenant), to_parent(Project.owner)),
        *map(selectinload, (Ticket.labels, Ticket.watchers)),
        *(selectinload(children).options(to_parent(user)) for children, user in _CHILDREN.items()),
    ]
    row = session.get(Ticket, id, options=options)
    children = {
        each.key: sorted([it.id, it.text, it.user.name] for it in getattr(row, each.key))
        for each in _CHILDREN
    }
    return {
        **_summary(row),
        **children,
        "body": row.body,
        "reporter": row.reporter.name,
        "project": [row.project.tenant.name, row.project.name, row.project.owner.name],
        "watchers": _names(row.watchers),
        "done": sorted(task.id for task in row.tasks if task.is_done),
    }


def _page(session, query, order, page):
    total = session.scalar(select(func.count()).select_from(query.subquery()))
    query = query.options(*map(joinedload, _PARENTS), selectinload(Ticket.labels))
    rows = session.scalars(query.order_by(*order, Ticket.id).limit(PAGE).offset(page * PAGE))
    return {"total": total, "items": [_summary(row) for row in rows]}


def open_tickets(session, project, page):
    query = select(Ticket).join(Ticket.status).where(Ticket.project_id == project, Status.is_open)
    return _page(session, query, [Ticket.updated_at.desc()], page)


def my_tickets(session, user, page):
    query = select(Ticket).join(Ticket.priority).where(Ticket.assignee_id == user)
    return _page(session, query, [Priority.weight.desc()], page)


def labelled_tickets(session, label, page):
    return _page(session, select(Ticket).where(Ticket.labels.any(Label.id == label)), [], page)


def tenant_tickets(session, tenant, page):
    query = select(Ticket).join(Ticket.project).where(Project.tenant_id == tenant)
    return _page(session, query, [Ticket.id.desc()], page)


def activity(session, project, page):
    query = select(Event).join(Event.ticket).where(Ticket.project_id == project).order_by(Event.id.desc())
    rows = session.scalars(query.options(joinedload(Event.user)).limit(PAGE).offset(page * PAGE))
    return [[row.ticket_id, row.text, row.user.name] for row in rows]


class Edit:
    """One request that writes. All but a login and a new name also touch the ticket, and log an event."""

    def __init__(self, session, id, now, random):
        self._session, self._now, self._random = session, now, random
        self._ticket = session.get(Ticket, id)
        self._user = self._one_of(User, USERS)

    def run(self, name):
        getattr(self, name)()
        self._user.last_seen = self._now
        if name not in ("log_in", "rename_user", "rename_milestone"):
            self._ticket.updated_at = self._now
            self._session.add(Event(ticket=self._ticket, user=self._user, text=name))

    def _one_of(self, model, count):
        """Of the ticket's tenant."""
        first = 1 + (self._ticket.id - 1) % TENANTS
        return self._session.get(model, self._random.randrange(first, count + 1, TENANTS))

    def log_in(self):
        pass

    def comment(self):
        self._ticket.comments.append(Comment(user=self._user, text=f"comment {self._now}"))
        if self._user not in self._ticket.watchers:
            self._ticket.watchers.append(self._user)

    def change_status(self):
        self._ticket.status = self._one_of(Status, STATUSES)

    def assign(self):
        self._ticket.assignee = self._one_of(User, USERS)

    def edit_text(self):
        self._ticket.body = f"body {self._now}"

    def toggle_label(self):
        labels, label = self._ticket.labels, self._one_of(Label, LABELS)
        (labels.remove if label in labels else labels.append)(label)

    def tick_task(self):
        task = min(self._ticket.tasks, key=lambda task: task.id)
        task.is_done = not task.is_done

    def open_ticket(self):
        like = {name: getattr(self._ticket, name) for name in ("project_id", "status_id", "priority_id")}
        new = Ticket(**like, reporter=self._user, title="new", body="", updated_at=self._now)
        new.labels.append(self._one_of(Label, LABELS))
        self._session.add(new)
        self._ticket = new

    def rename_user(self):
        self._user.name = f"name {self._now}"

    def rename_milestone(self):
        self._session.get(Milestone, self._ticket.project_id).name = f"release {self._now}"
