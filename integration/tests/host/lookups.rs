//! Each way in which a program looks for the driver.
