//! Policy files, their layers, and imports.
