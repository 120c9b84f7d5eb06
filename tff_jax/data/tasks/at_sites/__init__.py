"""How a server makes a task of data that stays at real sites, and how the sites answer it."""
